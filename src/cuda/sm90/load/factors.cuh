// How a warp brings a tile's factors, of any type and stride, into shared memory as fp32.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/pipeline/handover.cuh"

namespace octavo::gpu::sm90 {

__device__ __forceinline__ constexpr bool is_by_token(int kind) {
  return kind == Factors::token_scale || kind == Factors::row_sum;
}

/// The kinds lie one after another.
template <class T>
__device__ __forceinline__ float* staged_factors(const Ring& ring, const Thread& thread, int kind) {
  int before = 0;
#pragma unroll
  for (int each = 0; each < kind; ++each) before += is_by_token(each) ? T::kTokens : T::kChannels;
  return thread.shared_at<float>(ring.layout.factors_offset) + before;
}

template <class T>
class FactorLoader {
 public:
  __device__ FactorLoader(const Params& params, const Thread& thread)
      : params_(params), thread_(thread) {}

  /// Draws the channels' factors into L2, ahead of the weights that would otherwise delay them.
  __device__ void prefetch(const plan::Tile& tile) const {
    const int index = thread_.lane * (T::kChannels / kWarpSize);
    if (!params_.factors.any) return;
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind) {
      if (is_by_token(kind) || params_.factors.of[kind].data == nullptr) continue;
      ptx::prefetch_to_l2(address(kind, tile, index));
    }
  }

  __device__ void load(const plan::Tile& tile) {
    const Handover handover = Handover::of_factors(params_.ring, thread_);
    ptx::wait_for_prior_grid();
    handover.wait_until_empty(round_++);
#pragma unroll 1
    for (int first = thread_.lane; first < kLongest; first += kAtOnce * kWarpSize) {
      // All the loads start before any is used, so that they share one trip to memory.
      std::uint32_t raw[kKinds][kAtOnce];
      for_each_factor(
          [&](int kind, int i) { raw[kind][i] = load_raw(kind, tile, first + i * kWarpSize); });
      for_each_factor([&](int kind, int i) {
        const int index = first + i * kWarpSize;
        if (index >= count_of(kind)) return;
        staged_factors<T>(params_.ring, thread_, kind)[index] = value_of(kind, raw[kind][i]);
      });
    }
    handover.fill();
  }

 private:
  static constexpr int kKinds = T::kHasZeros ? Factors::kinds : Factors::zero;
  static constexpr int kLongest = T::kTokens > T::kChannels ? T::kTokens : T::kChannels;
  static constexpr int kAtOnce = T::kTradesRegisters && T::kHasZeros ? 2 : 4;
  /// The consumers that quantise a whole row leave its factors themselves.
  static constexpr int kTokens = T::kQuantizes && !T::kPromotes ? 0 : T::kTokens;

  __device__ static constexpr int count_of(int kind) {
    return is_by_token(kind) ? kTokens : T::kChannels;
  }

  __device__ static void for_each_factor(auto visit) {
#pragma unroll
    for (int kind = 0; kind < kKinds; ++kind) {
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (i * kWarpSize < count_of(kind)) visit(kind, i);
      }
    }
  }

  /// Tokens and channels past the edge borrow the last one's.
  __device__ const std::byte* address(int kind, const plan::Tile& tile, int index) const {
    const Factor& factor = params_.factors.of[kind];
    const int origin = is_by_token(kind) ? tile.first_token : tile.first_channel;
    return static_cast<const std::byte*>(factor.data) + tile.expert * factor.expert_stride +
           factor.run.quotient(min(origin + index, factor.last)) * factor.stride;
  }

  __device__ std::uint32_t load_raw(int kind, const plan::Tile& tile, int index) const {
    const Factor& factor = params_.factors.of[kind];
    if (factor.data == nullptr) return 0;
    const std::byte* place = address(kind, tile, index);
    if (factor.dtype == DType::fp32) return *reinterpret_cast<const std::uint32_t*>(place);
    return *reinterpret_cast<const std::uint16_t*>(place);
  }

  __device__ float value_of(int kind, std::uint32_t raw) const {
    const Factor& factor = params_.factors.of[kind];
    if (factor.data == nullptr) return factor.absent;
    if (factor.dtype == DType::fp16) return __half2float(__ushort_as_half(raw));
    return from_bits(factor.dtype == DType::bf16 ? raw << 16 : raw);
  }

  const Params& params_;
  const Thread& thread_;
  std::uint32_t round_ = 0;
};

}  // namespace octavo::gpu::sm90

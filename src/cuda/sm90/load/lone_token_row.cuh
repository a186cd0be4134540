// How the consumers quantise a lone token to INT8, while the first weights are on their way. Every
// block does so for itself, which is quicker than to wait for a kernel that does it once.
//
// The scale needs the whole row, so the block's share is read again, from L1, to be encoded. Its
// codes stay for the whole mainloop, in the rows that the stages keep for tokens: one row for each
// step along K. The arithmetic is the quantiser's own, and gives its bits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/quant/int8.cuh"
#include "cuda/sm90/epilogue/staging.cuh"
#include "cuda/sm90/load/factors.cuh"
#include "cuda/warp.cuh"
#include "numeric/int8.hpp"
#include "octavo/int8.hpp"

namespace octavo::gpu::sm90 {

/// From the first stage to the codes for a step. They are not swizzled.
template <class T>
__device__ __forceinline__ int lone_token_offset(unsigned step) {
  return static_cast<int>(step / T::kTokens * T::kStageBytes + step % T::kTokens * T::kDepth);
}

template <class T>
class LoneToken {
 public:
  __device__ LoneToken(const DenseParams& params, const Thread& thread)
      : params_(params),
        thread_(thread),
        partials_(*reinterpret_cast<Partials*>(Staging<T>(params.ring, thread).of(0, 0))) {}

  /// All the consumers call this.
  __device__ void quantize(const plan::Tile& tile) const {
    const std::uint16_t amax = largest_magnitude();
    if (params_.lone_token.dtype == DType::bf16) return quantize(tile, __ushort_as_bfloat16(amax));
    quantize(tile, __ushort_as_half(amax));
  }

 private:
  using Run = Pack<std::uint32_t, kWideRun / 2>;
  static constexpr int kThreads = T::kConsumerThreads;
  static constexpr float kFloor = Int8Options{}.floor;

  /// They borrow the first warp's staging, which is idle until its mainloop ends.
  struct Partials {
    std::uint32_t magnitudes[T::kConsumerWarps];
    int sums[T::kConsumerWarps];
  };
  static_assert(sizeof(Partials) <= T::kBufferBytes);

  __device__ static int thread_index() { return static_cast<int>(threadIdx.x); }
  __device__ static void meet() { ptx::wait_for_group<kThreads, 1>(0); }

  __device__ int cols() const { return static_cast<int>(params_.lone_token.cols); }

  template <class Value>
  __device__ const Value* row() const {
    return static_cast<const Value*>(params_.lone_token.data);
  }

  /// A run's bits. They are zeros past the end of the row.
  __device__ Run read(int col) const {
    return col < cols() ? *reinterpret_cast<const Run*>(row<std::uint16_t>() + col) : Run{};
  }

  /// In either type, magnitudes are in the order of their bits, and a NaN is above them all.
  __device__ std::uint16_t largest_magnitude() const {
    constexpr int kLoadsAtOnce = 8;
    constexpr int kStride = kThreads * kWideRun;
    std::uint32_t most = 0;
#pragma unroll 1
    for (int first = 0; first < cols(); first += kLoadsAtOnce * kStride) {
      Run runs[kLoadsAtOnce];
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        runs[i] = read(first + i * kStride + thread_index() * kWideRun);
      }
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce * kWideRun / 2; ++i) {
        most = __vmaxu2(most, runs[i / 4].values[i % 4] & 0x7FFF'7FFF);
      }
    }
    most = __reduce_max_sync(kAllLanes, max(most & 0xFFFF, most >> 16));
    if (thread_.lane == 0) partials_.magnitudes[thread_.warp] = most;
    meet();
    return __reduce_max_sync(kAllLanes, partials_.magnitudes[thread_.lane % T::kConsumerWarps]);
  }

  template <class Value>
  __device__ void quantize(const plan::Tile& tile, Value amax) const {
    const float scale = int8::row_scale(static_cast<float>(amax), kFloor, DType::fp32);
    const Encoder encoder(scale);
    encode<Value>(tile, encoder);
    const bool has_zeros = params_.factors.of[Factors::zero].data != nullptr;
    const float row_sum = has_zeros ? int8::row_sum(sum_of_codes<Value>(encoder), scale) : 0;
    if (threadIdx.x == 0) {
      *staged_factors<T>(params_.ring, thread_, Factors::token_scale) = scale;
      *staged_factors<T>(params_.ring, thread_, Factors::row_sum) = row_sum;
    }
    meet();  // Publishes those and the codes, and frees the staging.
  }

  template <class Value>
  __device__ auto codes_at(int col, const Encoder& encoder) const {
    return encode_int8(convert_run<float>(bit_cast<Pack<Value, kWideRun>>(read(col))), encoder);
  }

  template <class Value>
  __device__ void encode(const plan::Tile& tile, const Encoder& encoder) const {
    const int share = tile.blocks() * T::kDepth;
#pragma unroll 1
    for (int col = thread_index() * kWideRun; col < share; col += kThreads * kWideRun) {
      std::byte* codes = thread_.shared_at(lone_token_offset<T>(col / T::kDepth) + col % T::kDepth);
      store_codes(reinterpret_cast<std::uint8_t*>(codes),
                  codes_at<Value>(tile.first_block * T::kDepth + col, encoder));
    }
  }

  /// Of the whole row, and not only of this block's share.
  template <class Value>
  __device__ int sum_of_codes(const Encoder& encoder) const {
    int sum = 0;
#pragma unroll 2
    for (int col = thread_index() * kWideRun; col < cols(); col += kThreads * kWideRun) {
      sum = add_codes(sum, codes_at<Value>(col, encoder));
    }
    sum = WarpLanes::sum(sum);
    if (thread_.lane == 0) partials_.sums[thread_.warp] = sum;
    meet();
    return WarpLanes::sum(thread_.lane < T::kConsumerWarps ? partials_.sums[thread_.lane] : 0);
  }

  const DenseParams& params_;
  const Thread& thread_;
  Partials& partials_;
};

}  // namespace octavo::gpu::sm90

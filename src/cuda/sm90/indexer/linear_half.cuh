// The linear half of a row's score, as four more heads.
//
// max(0, s) = (|s| + s) / 2. An FMA takes an absolute value for free, and the sum over all heads of
// weight * s is one product, of the key with the weighted sum of the heads. That sum is written in
// FP8 *digits*, each of which encodes what those before it have missed. Four hold 16 bits, which is
// more than a wgmma keeps of any product.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/indexer/shared.cuh"

namespace octavo::gpu::scoring {

/// A warpgroup does this for a band's four rows. A lane has four places of one row's sum.
template <int kHeads>
class LinearHalf {
 public:
  using Weights = float[kHeads + kLinearHeads];

  __device__ LinearHalf(std::byte* band, const sm90::Thread& thread)
      : band_(band), thread_(thread) {}

  /// Puts the digits after the band's heads, and their weights after the lane's.
  __device__ void append(Weights& weights, Extremes& extremes) const {
    float sums[kOwnPlaces] = {};
#pragma unroll 1
    for (int half = 1; half >= 0; --half) {
      sums[2] = sums[0];  // Registers cannot be indexed.
      sums[3] = sums[1];
      add_up(half, weights, sums);
    }
    const float unit = unit_for(sums, extremes);
    float scale = __frcp_rn(unit);
#pragma unroll
    for (int digit = 0; digit < kLinearHeads; ++digit, scale = kRadix) {
      weights[kHeads + digit] = digit == 0 ? unit : weights[kHeads + digit - 1] / kRadix;
#pragma unroll
      for (int i = 0; i < kOwnPlaces; ++i) {
        const auto code = static_cast<Fp8::Code>(encode_fp8_pair(sums[i] * scale, 0));
        code_at(kHeads + digit, i / 2 * kHalfWidth + first_place() + i % 2 * 8) = code;
        sums[i] = sums[i] * scale - static_cast<float>(decode_fp8(code));
      }
    }
    ptx::fence_async_proxy();
    wait_for_warpgroup();
  }

 private:
  static constexpr int kHalfWidth = kMostWidth / 2;
  static_assert(kHalfWidth == kTileKeys);
  static constexpr int kOwnPlaces = 4;
  static constexpr float kRadix = 16;  ///< FP8 has four significant bits.

  __device__ int warp() const { return thread_.warp % sm90::kWarpsPerGroup; }
  __device__ int member() const { return thread_.lane & (kWovenRows - 1); }
  __device__ int first_place() const { return warp() * kWarpKeys + thread_.row(); }

  __device__ void wait_for_warpgroup() const {
    ptx::wait_for_group<kWarpgroupSize, kConsumers>(thread_.warpgroup());
  }

  /// Two places in one half of the width. The heads' products with keys that are 1 in one place
  /// are their codes as floats. Converting them one by one measures slower.
  __device__ void add_up(int half, const Weights& weights, float* sums) const {
    constexpr std::uint32_t kOne = 0x38;
    std::uint32_t keys[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int first = i / 2 * 16 + member() * 4;  // Of the word's four places.
      const auto place = static_cast<unsigned>(first_place() + i % 2 * 8 - first);
      keys[i / 4][i % 4] = place < 4 ? kOne << 8 * place : 0;
      ptx::pin(keys[i / 4][i % 4]);
    }
    float codes[kHeads * kWovenRows / 2];
    const ptx::WgmmaOperand heads = ptx::WgmmaOperand(band_) + half * kHalfWidth;
    ptx::wgmma_begin();
#pragma unroll
    for (int k = 0; k < 2; ++k) ptx::wgmma_fp8(codes, keys[k], heads + 32 * k, k > 0);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>(codes);
    float parts[4] = {};
#pragma unroll
    for (int i = 0; i < 2 * kHeads; ++i) {
      parts[i % 4] = fmaf(codes[i], weights[i / 4 * 2 + i % 2], parts[i % 4]);
    }
    sums[0] = parts[0] + parts[1];
    sums[1] = parts[2] + parts[3];
  }

  /// A power of two that brings the row's sum below 256, where every later digit then stays.
  __device__ float unit_for(const float (&sums)[kOwnPlaces], Extremes& extremes) const {
    float largest = 0x1p-119F;  // The unit must have a reciprocal.
#pragma unroll
    for (const float sum : sums) largest = fmaxf(largest, fabsf(sum));
#pragma unroll
    for (int distance = kWovenRows; distance < WarpLanes::kCount; distance *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    }
    auto& of_warps = extremes[thread_.warpgroup()][member()];
    if (thread_.lane < kWovenRows) of_warps.values[warp()] = largest;
    wait_for_warpgroup();
#pragma unroll
    for (const float each : of_warps.values) largest = fmaxf(largest, each);
    return from_bits(to_bits(largest) & kFp32Infinity) / 128;
  }

  __device__ Fp8::Code& code_at(int head, int place) const {
    const int column = 2 * member() + head % 2;  // Of the eight that the swizzle mixes.
    const int offset = (head / 2 * 8 + column) * kMostWidth + (place ^ 16 * column);
    return reinterpret_cast<Fp8::Code&>(band_[offset]);
  }

  std::byte* band_;
  const sm90::Thread& thread_;
};

}  // namespace octavo::gpu::scoring

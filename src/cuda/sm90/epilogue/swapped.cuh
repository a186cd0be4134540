// The epilogue for a swapped tile, in which each warp holds 16 channels of every token.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sm90/epilogue/quads.cuh"
#include "cuda/sm90/epilogue/staging.cuh"

namespace octavo::gpu::sm90 {

/// `T` is the tile's shape, and `Stage` the kernel's largest.
template <class T, class Stage = T>
class SwappedEpilogue {
 public:
  __device__ SwappedEpilogue(const Params& params, const Thread& thread)
      : output_(params.output), buffer_(Staging<Stage>(params.ring, thread)[0]), thread_(thread) {}

  __device__ void store(const plan::Tile& tile, const Results<T>& results,
                        Subtiles owned = {}) const {
    if (!output_.aligned_octets) return store_by_quads(tile, results[0], owned);
    if (output_.matrix.dtype == DType::bf16) {
      store_transposed<__nv_bfloat16>(tile, results[0], owned);
    } else {
      store_transposed<__half>(tile, results[0], owned);
    }
  }

  /// For fp32, addends and odd layouts. The fragments wait in the buffer, so that the long store is
  /// a loop.
  __device__ void store_by_quads(const plan::Tile& tile, const float* results,
                                 Subtiles owned = {}) const {
    constexpr int kPerBuffer = Stage::kBufferBytes / kFragmentBytes;
    float4* staged = reinterpret_cast<float4*>(buffer_) + thread_.lane;
#pragma unroll
    for (int first = 0; first < T::kFragments; first += kPerBuffer) {
      const int count = first + kPerBuffer < T::kFragments ? kPerBuffer : T::kFragments - first;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const float* values = results + 4 * (first + i);
        staged[i * kWarpSize] = {values[0], values[1], values[2], values[3]};
      }
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        if (!owned.has((first + i) * kFragmentCols / T::kSubtileCols)) continue;
        store_swapped(output_, tile, thread_, (first + i) * kFragmentCols, thread_.warp_row<T>(),
                      staged[i * kWarpSize]);
      }
    }
  }

 private:
  /// A subtile is transposed in the buffer, and each token leaves as one sector from two lanes.
  template <class Result>
  __device__ void store_transposed(const plan::Tile& tile, const float* results,
                                   Subtiles owned) const {
    constexpr int kSubtileBytes = 16 * kWarpSize;
    constexpr int kSubtilesPerBuffer = Stage::kBufferBytes / kSubtileBytes;
    const int lane = thread_.lane;
    const int channel = tile.first_channel + thread_.warp_row<T>() + lane % 2 * 8;
    const int tokens = channel < output_.matrix.cols ? tile.tokens : 0;
    Result* first = element<Result>(output_.matrix, tile.first_token + lane / 2, 0) + channel;
#pragma unroll
    for (int subtile = 0; subtile < T::kSubtiles; ++subtile) {
      if (subtile % kSubtilesPerBuffer == 0) Staging<Stage>::reclaim();
      if (!owned.has(subtile)) continue;
      std::byte* staged = buffer_ + subtile % kSubtilesPerBuffer * kSubtileBytes;
      const auto pair = [&](int i) {
        const int index = (8 * subtile + 2 * i) % (T::kTokens / 2);  // A lone fragment goes twice.
        return pack_pair<Result>(results[index], results[index + 1]);
      };
      ptx::store_matrices_transposed(staged + (lane / 16 * 8 + lane % 8) * 32 + lane / 8 % 2 * 16,
                                     {pair(0), pair(1), pair(2), pair(3)});
      __syncwarp();
      const uint4 values = *reinterpret_cast<const uint4*>(staged + 16 * lane);
      if (T::kSubtileCols * subtile + lane / 2 < tokens) {
        *reinterpret_cast<uint4*>(first + T::kSubtileCols * subtile * output_.matrix.row_stride) =
            values;
      }
    }
  }

  const Output& output_;
  std::byte* buffer_;
  const Thread& thread_;
};

}  // namespace octavo::gpu::sm90

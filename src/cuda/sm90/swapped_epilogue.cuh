// The epilogue for a swapped tile, in which each warp holds 16 channels of every token.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sm90/output.cuh"
#include "cuda/sm90/panels.cuh"

namespace octavo::gpu::sm90 {

/// `T` is the tile's shape, and `Stage` the kernel's largest.
template <class T, class Stage = T>
class SwappedEpilogue {
 public:
  __device__ SwappedEpilogue(const Output& output, const plan::SharedLayout& layout,
                             const Seat& seat)
      : output_(output), panel_(Panels<Stage>(layout, seat)[0]), seat_(seat) {}

  __device__ void store(const plan::Tile& tile, const Sums<T>& sums, Turns turns = {}) const {
    if (!output_.aligned_octets) return store_by_quads(tile, sums[0], turns);
    if (output_.matrix.dtype == DType::bf16) {
      store_transposed<__nv_bfloat16>(tile, sums[0], turns);
    } else {
      store_transposed<__half>(tile, sums[0], turns);
    }
  }

  /// For fp32 and odd layouts. The fragments wait in the panel, so that the long store is a loop.
  __device__ void store_by_quads(const plan::Tile& tile, const float* sums,
                                 Turns turns = {}) const {
    constexpr int kPerPanel = Stage::kPanelBytes / plan::kFragmentBytes;
    float4* staged = reinterpret_cast<float4*>(panel_) + seat_.lane;
#pragma unroll
    for (int first = 0; first < T::kFragments; first += kPerPanel) {
      const int count = first + kPerPanel < T::kFragments ? kPerPanel : T::kFragments - first;
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const float* values = sums + 4 * (first + i);
        staged[i * kWarpSize] = {values[0], values[1], values[2], values[3]};
      }
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        if (!turns.has((first + i) * kFragmentCols / kTurnTokens)) continue;
        store_swapped(output_, tile, seat_, (first + i) * kFragmentCols, seat_.warp_row<T>(0),
                      staged[i * kWarpSize]);
      }
    }
  }

 private:
  /// A turn's tokens turn over in the panel, and each leaves as one sector from two lanes.
  template <class Result>
  __device__ void store_transposed(const plan::Tile& tile, const float* sums, Turns turns) const {
    constexpr int kTurnBytes = 16 * kWarpSize;
    constexpr int kTurnsPerPanel = Stage::kPanelBytes / kTurnBytes;
    const int lane = seat_.lane;
    const int channel = tile.first_channel + seat_.warp_row<T>(0) + lane % 2 * 8;
    const int tokens = channel < output_.matrix.cols ? tile.tokens : 0;
    Result* first = element<Result>(output_.matrix, tile.first_token + lane / 2, 0) + channel;
#pragma unroll
    for (int turn = 0; turn < T::kTurns; ++turn) {
      if (turn % kTurnsPerPanel == 0) Panels<Stage>::reclaim();
      if (!turns.has(turn)) continue;
      std::byte* staged = panel_ + turn % kTurnsPerPanel * kTurnBytes;
      const auto pair = [&](int i) {
        const int index = (8 * turn + 2 * i) % (T::kTokens / 2);  // A lone fragment goes twice.
        return pack_pair<Result>(sums[index], sums[index + 1]);
      };
      ptx::store_matrices_transposed(staged + (lane / 16 * 8 + lane % 8) * 32 + lane / 8 % 2 * 16,
                                     {pair(0), pair(1), pair(2), pair(3)});
      __syncwarp();
      const uint4 values = *reinterpret_cast<const uint4*>(staged + 16 * lane);
      if (kTurnTokens * turn + lane / 2 < tokens) {
        *reinterpret_cast<uint4*>(first + kTurnTokens * turn * output_.matrix.row_stride) = values;
      }
    }
  }

  const Output& output_;
  std::byte* panel_;
  const Seat& seat_;
};

}  // namespace octavo::gpu::sm90

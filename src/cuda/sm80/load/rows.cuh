// Rows of 128 bytes, from global memory to a stage, where they lie swizzled.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/async_load.cuh"
#include "cuda/sm80/pipeline/thread_coords.cuh"
#include "cuda/swizzle.cuh"

namespace octavo::gpu::sm80 {

/// How much of the chunk that starts at this byte of a row exists.
__device__ __forceinline__ int bytes_in_chunk(const ConstMatrix& rows, int first_byte) {
  return min(max(static_cast<int>(rows.cols) - first_byte, 0), kChunkBytes);
}

/// Copies `count` rows. Those after them keep stale codes, which reach only results that are never
/// stored. A *turn* fills eight rows of the stage, from rows that are `kApart` apart. Several warps
/// can share the work: each starts at its own turn, and takes every `kWarps`th. A block's segments
/// lie `kSegmentBytes` apart in the stage.
template <int kMostTurns, int kWarps = 1, int kApart = 1, int kSegments = 1, int kSegmentBytes = 0>
class RowLoader {
  static_assert(kWarps == 1 || kApart == 1);

 public:
  __device__ RowLoader(const ConstMatrix& codes, const std::byte* first, int count, int lane,
                       int first_turn = 0)
      : codes_(codes), k_(lane % 8 * kChunkBytes) {
    const int row = 8 * first_turn + lane / 8;
    source_ = kept(first + kApart * row * codes.row_stride + k_);
    place_ = place_of(row, lane % 8);
    rows_left_ = count - kApart * row;
  }

  /// Unless the block is whole, codes past the end of K become zeros. `enabled` spares a branch.
  template <bool kWhole>
  __device__ void load(std::uint32_t part, int block, bool enabled = true) const {
    const int rows_left = enabled ? rows_left_ : 0;
    const int first_byte = block * kSegments * kTokenRowBytes;
    const std::byte* first = source_ + first_byte;
    const std::byte* sources[] = {first, first + 4 * kApart * codes_.row_stride};
    constexpr int kUnrolled = kWhole ? kMostTurns : 1;
#pragma unroll kUnrolled
    for (int turn = 0; turn < kMostTurns; ++turn) {
#pragma unroll
      for (int row = 0; row < 8; row += 4) {
        const std::byte*& source = sources[row / 4];
        const std::uint32_t place =
            moved(part + place_, row, 0) + turn * 8 * kWarps * kTokenRowBytes;
        if (turn * kStep + kApart * row < rows_left) {
#pragma unroll
          for (int segment = 0; segment < kSegments; ++segment) {
            const int along = segment * kTokenRowBytes;
            if constexpr (kWhole) {
              ptx::load_chunk(place + segment * kSegmentBytes, source + along);
            } else {
              ptx::load_chunk(place + segment * kSegmentBytes, source + along,
                              bytes_in_chunk(codes_, first_byte + along + k_));
            }
          }
        }
        source = ptx::step(source, kStep * codes_.row_stride);
      }
    }
  }

 private:
  static constexpr int kStep = kApart == 1 ? 8 * kWarps : 1;  ///< In the matrix, for each turn.

  const ConstMatrix& codes_;
  int k_;
  const std::byte* source_;
  std::uint32_t place_;
  int rows_left_;
};

/// A slice's warps share the loading of its tokens. Where their number is not compiled in, each
/// takes neighbouring turns, so that its places in the stage are still constants apart.
template <class T>
using TokenLoader = RowLoader<T::kTurns, T::kHasFixedWidth ? T::kSliceWarps : 1, 1, T::kSegments,
                              T::kTokens * kTokenRowBytes>;

template <class T>
__device__ __forceinline__ TokenLoader<T> token_loader(const Params& params, const plan::Tile& tile,
                                                       const ThreadCoords& thread) {
  const ConstMatrix& codes = params.inputs.tokens;
  const std::byte* first = element<std::byte>(codes, tile.first_token, 0);
  if constexpr (T::kHasFixedWidth) return {codes, first, tile.tokens, thread.lane, thread.column};
  const int turns = params.layout.turns;
  const int end = min(tile.tokens, (thread.column + 1) * turns * kMmaTokens);
  return {codes, first, end, thread.lane, thread.column * turns};
}

/// The start of a channel's codes, where they lie in plain rows.
__device__ __forceinline__ const std::byte* weight_row(const Inputs& inputs, const plan::Tile& tile,
                                                       int channel) {
  return element<std::byte>(inputs.weights, channel, 0) + tile.expert * inputs.expert_stride;
}

/// A warp's 8-bit weights. A thread's sums come from every eighth row of the stage, so this order
/// makes them four neighbouring channels.
using WeightLoader = RowLoader<kWarpChannels / 8, 1, kWarpChannels / 8>;

__device__ __forceinline__ WeightLoader weight_loader(const Inputs& inputs, const plan::Tile& tile,
                                                      const ThreadCoords& thread) {
  const int channel = thread.first_channel(tile);
  return {inputs.weights, weight_row(inputs, tile, channel), inputs.scales.channels - channel,
          thread.lane};
}

}  // namespace octavo::gpu::sm80

// Rows of one-byte codes, from global memory through a stage to mma.sync's operands.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/async_load.cuh"
#include "cuda/sm80/tiling.cuh"
#include "cuda/swizzle.cuh"

namespace octavo::gpu::sm80 {

/// Copies `count` rows. Those after them keep stale codes, which reach only results that are never
/// stored. A *turn* fills eight rows of the stage, from rows that are `kApart` apart. Several warps
/// can share the work, by taking turns.
template <int kMostTurns, int kWarps = 1, int kApart = 1>
class RowLoader {
  static_assert(kWarps == 1 || kApart == 1);

 public:
  __device__ RowLoader(const ConstMatrix& codes, const std::byte* first, int count, int lane,
                       int warp = 0)
      : codes_(codes), k_(lane % 8 * kChunkBytes) {
    const int row = 8 * warp + lane / 8;
    source_ = kept(first + kApart * row * codes.row_stride + k_);
    place_ = place_of(row, lane % 8);
    rows_left_ = count - kApart * row;
  }

  /// Unless the block is whole, codes past the end of K become zeros.
  template <bool kWhole>
  __device__ void load(std::uint32_t part, int block) const {
    const int bytes =
        min(max(static_cast<int>(codes_.cols) - block * kBlockK - k_, 0), kChunkBytes);
    const std::byte* first = source_ + block * kBlockK;
    const std::byte* sources[] = {first, first + 4 * kApart * codes_.row_stride};
    constexpr int kUnrolled = kWhole ? kMostTurns : 1;
#pragma unroll kUnrolled
    for (int turn = 0; turn < kMostTurns; ++turn) {
#pragma unroll
      for (int row = 0; row < 8; row += 4) {
        const std::byte*& source = sources[row / 4];
        const std::uint32_t place = moved(part + place_, row, 0) + turn * 8 * kWarps * kBlockK;
        if (turn * kStep + kApart * row < rows_left_) {
          if constexpr (kWhole) {
            ptx::load_chunk(place, source);
          } else {
            ptx::load_chunk(place, source, bytes);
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

/// The loader of a slice's tokens.
template <class T>
__device__ __forceinline__ RowLoader<T::kTurns, T::kSliceWarps> token_loader(
    const ConstMatrix& codes, const plan::Tile& tile, const Seat& seat) {
  return {codes, element<std::byte>(codes, tile.first_token, 0), tile.tokens, seat.lane,
          seat.column};
}

class TokenReader {
 public:
  __device__ explicit TokenReader(int lane) : place_(place_of(lane % 8, lane / 8)) {}

  /// Eight tokens' operands, for an even depth and the next.
  __device__ void read(std::uint32_t (*words)[2], std::uint32_t part, int fragment,
                       int depth) const {
    std::uint32_t four[4];
    ptx::load_matrices(four, moved(part + place_, 0, 2 * depth) + fragment * kMmaTokens * kBlockK);
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i / 2][i % 2] = four[i];
  }

  /// The same for each depth of a stage.
  __device__ void read(std::uint32_t (&words)[kDepths][2], std::uint32_t part, int fragment) const {
#pragma unroll
    for (int depth = 0; depth < kDepths; depth += 2) read(words + depth, part, fragment, depth);
  }

 private:
  std::uint32_t place_;
};

class WeightReader {
 public:
  __device__ explicit WeightReader(int lane) : place_(place_of(lane % 16, lane / 16)) {}

  /// A warp's operands at one depth.
  __device__ void read(std::uint32_t (&words)[kHalves][4], std::uint32_t part, int depth) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      ptx::load_matrices(words[half], moved(part + place_, half * kMmaChannels, 2 * depth));
    }
  }

 private:
  std::uint32_t place_;
};

}  // namespace octavo::gpu::sm80

// The epilogue for unswapped tiles. Each warp passes its own rows through its own staging buffers,
// and sends them on or leaves them for the store warp.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/quad.cuh"
#include "cuda/sm90/epilogue/staging.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class UnswappedEpilogue {
 public:
  __device__ UnswappedEpilogue(const Params& params, const Thread& thread)
      : output_(params.output), staging_(params.ring, thread), thread_(thread) {}

  /// If the results `stay` in the buffers, the store warp sends them.
  __device__ void store(const plan::Tile& tile, const Results<T>& results, Subtiles owned = {},
                        bool stay = false) const {
    if (!output_.aligned_octets) return store_by_quads(tile, results, owned);
    staging_.reclaim();
    if (output_.matrix.dtype == DType::bf16) {
      store_by_tma<__nv_bfloat16>(tile, results, owned, stay);
    } else {
      store_by_tma<__half>(tile, results, owned, stay);
    }
  }

 private:
  static_assert(T::kCols % T::kSubtileCols == 0);
  static constexpr int kChunksPerRow = T::kSubtileCols * 2 / 16;

  /// TMA's swizzle: the index of a 128-byte line is XORed into the index of the 16-byte chunk.
  __device__ static int swizzle(int offset) {
    return offset ^ ((offset >> 7 & (kChunksPerRow - 1)) << 4);
  }

  /// Each subtile leaves as soon as it is staged. One fence for all of them is about 1% slower.
  template <class Result>
  __device__ void store_by_tma(const plan::Tile& tile, const Results<T>& results, Subtiles owned,
                               bool stay) const {
    int next = 0;
#pragma unroll
    for (int index = 0; index < T::kSubtiles; ++index) {
      if (!owned.has(index)) continue;
      std::byte* staged = staging_[next];
      next = next + 1 == staging_.count() ? 0 : next + 1;
      fill<Result>(staged, index, results);
      if (stay) continue;
      ptx::fence_async_proxy();
      __syncwarp();
      send(tile, index, staged);
      if (next == 0 && index + 1 < T::kSubtiles) staging_.reclaim();
    }
  }

  template <class Result>
  __device__ void fill(std::byte* staged, int index, const Results<T>& results) const {
    // Lanes 0-15 address the rows of one fragment, and lanes 16-31 those of the next.
    const int lane_offset = thread_.lane % kWarpRows * T::kSubtileCols * 2 + thread_.lane / 16 * 16;
#pragma unroll
    for (int offset = 0; offset < T::kSubtileCols; offset += 2 * kFragmentCols) {
      const int col = index % T::kSubtilesAcross * T::kSubtileCols + offset;
      const float* values = &results[index / T::kSubtilesAcross][col / 2];
      const auto pair = [&](int i) { return pack_pair<Result>(values[2 * i], values[2 * i + 1]); };
      ptx::store_matrices(staged + swizzle(lane_offset + offset * 2),
                          {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  __device__ void send(const plan::Tile& tile, int index, const std::byte* staged) const {
    const int first_row = thread_.warp_row<T>(index / T::kSubtilesAcross);
    const int token = tile.first_token + first_row;
    const int channel = tile.first_channel + index % T::kSubtilesAcross * T::kSubtileCols;
    const int rows = tile.tokens - first_row;
    if (T::kGrouped && rows < kWarpRows) return copy_rows(token, rows, channel, staged);
    if (ptx::elect_one()) {
      ptx::store_box({&output_.boxes, token, channel}, staged,
                     ptx::cache_policy(output_.outgrows_l2));
      ptx::commit_stores();
    }
  }

  /// TMA stops at the matrix's edge, but not at a group's.
  __device__ void copy_rows(int token, int rows, int channel, const std::byte* staged) const {
#pragma unroll 1
    for (int chunk = thread_.lane; chunk < rows * kChunksPerRow; chunk += kWarpSize) {
      const int col = channel + chunk % kChunksPerRow * 8;
      if (col >= output_.matrix.cols) continue;
      *reinterpret_cast<uint4*>(
          element<std::uint16_t>(output_.matrix, token + chunk / kChunksPerRow, 0) + col) =
          *reinterpret_cast<const uint4*>(staged + swizzle(16 * chunk));
    }
  }

  /// Each store waits for its addend, so the warp first draws all of its own into L2 at once.
  __device__ void prefetch_addend(const plan::Tile& tile) const {
    const ConstMatrix& addend = output_.addend;
    if (addend.data == nullptr) return;
    constexpr int kLineCols = kBankBytes / sizeof(float);
    const int end = min(tile.first_channel + T::kCols, static_cast<int>(addend.cols));
    const int row =
        thread_.warp_row<T>(thread_.lane / kWarpRows % T::kMmaTiles) + thread_.lane % kWarpRows;
    if (row >= tile.tokens) return;
#pragma unroll 1
    for (int channel = tile.first_channel; channel < end; channel += kLineCols) {
      ptx::prefetch_to_l2(address_of(addend, tile.first_token + row, channel));
    }
  }

  /// For fp32, addends, and layouts that TMA cannot write. A buffer holds eight rows in fp32.
  __device__ void store_by_quads(const plan::Tile& tile, const Results<T>& results,
                                 Subtiles owned) const {
    prefetch_addend(tile);
    auto* staged = reinterpret_cast<float*>(staging_[0]);
#pragma unroll
    for (int index = 0; index < T::kSubtiles * 2; ++index) {
      if (!owned.has(index / 2)) continue;
      const int half = index % 2;
      const int mma_tile = index / 2 / T::kSubtilesAcross;
      const int first_col = index / 2 % T::kSubtilesAcross * T::kSubtileCols;
#pragma unroll
      for (int col = 0; col < T::kSubtileCols; col += kFragmentCols) {
        const float* values = &results[mma_tile][(first_col + col) / 2 + 2 * half];
        *reinterpret_cast<float2*>(staged + thread_.row() * T::kSubtileCols + col +
                                   thread_.col()) = {values[0], values[1]};
      }
      __syncwarp();
      const int first_row = thread_.warp_row<T>(mma_tile) + 8 * half;
      const int end = min(8, tile.tokens - first_row) * T::kSubtileCols;
#pragma unroll 1
      for (int i = 4 * thread_.lane; i < end; i += 4 * kWarpSize) {
        store_quad(output_, tile.first_token + first_row + i / T::kSubtileCols,
                   tile.first_channel + first_col + i % T::kSubtileCols,
                   *reinterpret_cast<const Quad*>(staged + i));
      }
      __syncwarp();  // The next round overwrites the buffer.
    }
  }

  const Output& output_;
  Staging<T> staging_;
  const Thread& thread_;
};

}  // namespace octavo::gpu::sm90

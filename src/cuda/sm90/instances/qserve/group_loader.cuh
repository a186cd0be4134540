// How the scale warp brings each group's scales and zeros into the pipeline, in one cp.async.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/pipeline/pipeline.cuh"
#include "format/qserve.hpp"

namespace octavo::gpu::sm90 {

template <class T>
class GroupLoader {
  static_assert(T::kChannels == 4 * kWarpSize && T::kDepth == qserve::kGroupCols);

 public:
  __device__ GroupLoader(const Params& params, const Thread& thread)
      : scales_(params.scales), pipeline_(params.ring, thread), lane_(thread.lane) {}

  /// What the slots hold for weights that have no groups.
  __device__ static std::uint32_t unit(std::uint32_t word) {
    return word / kWarpSize % 2 == 0 ? qserve::kUnitScales : 0;
  }

  /// Draws the first groups into L2 while the preceding kernel ends.
  __device__ void start(const plan::Tile& tile) const {
    const int group = tile.first_block + lane_;
    if (group < tile.end_block) {
      ptx::prefetch_to_l2(address(scales_.group_scales, group, tile.first_channel));
      ptx::prefetch_to_l2(address(scales_.group_zeros, group, tile.first_channel));
    }
  }

  __device__ void load(const plan::Tile& tile) {
    const std::byte* source = chunk(tile, tile.first_block);
    const std::int64_t stride = matrix().row_stride;
    ptx::wait_for_prior_grid();
#pragma unroll 1
    for (int group = tile.first_block; group < tile.end_block;
         ++group, source += stride, pipeline_.advance()) {
      pipeline_.wait_until_empty();
      if (lane_ < 2 * kChunks) {
        ptx::load_chunk(ptx::shared_address(pipeline_.slot()) + lane_ * kChunkBytes, source);
      }
      ptx::arrive_after_words(pipeline_.full());
    }
  }

 private:
  static constexpr int kChunkBytes = ptx::kChunkBytes;
  static constexpr int kChunks = T::kChannels / kChunkBytes;  ///< Of scales, and as many of zeros.

  __device__ const ConstMatrix& matrix() const {
    return lane_ < kChunks ? scales_.group_scales : scales_.group_zeros;
  }

  /// This lane's. Channels past the edge borrow the last chunk.
  __device__ const std::byte* chunk(const plan::Tile& tile, int group) const {
    return address(matrix(), group, tile.first_channel + lane_ % kChunks * kChunkBytes);
  }

  __device__ static const std::byte* address(const ConstMatrix& matrix, int group, int col) {
    return element<std::byte>(matrix, group, 0) +
           min(col, static_cast<int>(matrix.cols) - kChunkBytes);
  }

  const StreamedScales& scales_;
  Pipeline<T> pipeline_;
  int lane_;
};

}  // namespace octavo::gpu::sm90

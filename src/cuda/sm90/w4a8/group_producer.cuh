// The warp that brings each group's scales and zeros into the pipeline: a word a lane of each.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "numeric/w4a8.hpp"

namespace octavo::gpu::sm90 {

template <class T>
class GroupProducer {
  static_assert(T::kChannels == 4 * kWarpSize && kBlockK == w4a8::kGroupCols);

 public:
  __device__ GroupProducer(const Int4Weight& weight, const Ring& ring, const Seat& seat)
      : weight_(weight), pipeline_(ring, seat), lane_(seat.lane) {}

  /// Waits for the preceding kernel, and meanwhile draws the first groups into L2.
  __device__ void start(const plan::Tile& tile) const {
    const int group = tile.first_block + lane_;
    if (has_groups() && group < tile.end_block) {
      ptx::prefetch_to_l2(word(weight_.group_scales, group, tile.first_channel));
      ptx::prefetch_to_l2(word(weight_.group_zeros, group, tile.first_channel));
    }
    ptx::wait_for_prior_grid();
  }

  __device__ void load(const plan::Tile& tile) {
    const int col = tile.first_channel + 4 * lane_;
#pragma unroll 1
    for (int group = tile.first_block; group < tile.end_block; ++group, pipeline_.advance()) {
      auto* slot = reinterpret_cast<std::uint32_t*>(pipeline_.scales(0)) + lane_;
      pipeline_.wait_until_empty();
      if (has_groups()) {
        ptx::load_word(slot, word(weight_.group_scales, group, col));
        ptx::load_word(slot + kWarpSize, word(weight_.group_zeros, group, col));
        ptx::arrive_after_words(pipeline_.full());
      } else {
        slot[0] = w4a8::kUnitScales;
        slot[kWarpSize] = 0;
        ptx::arrive(pipeline_.full());
      }
    }
  }

 private:
  __device__ bool has_groups() const { return weight_.group_scales.data != nullptr; }

  /// Channels past the edge borrow the last word.
  __device__ static const std::byte* word(const ConstMatrix& matrix, int group, int col) {
    return element<std::byte>(matrix, group, 0) + min(col, static_cast<int>(matrix.cols) - 4);
  }

  const Int4Weight& weight_;
  Pipeline<T> pipeline_;
  int lane_;
};

}  // namespace octavo::gpu::sm90

// The weights' float scales.
#pragma once

#include <cstdint>

#include "cuda/ptx/async_load.cuh"
#include "cuda/quad.cuh"
#include "cuda/sm80/pipeline/thread_coords.cuh"

namespace octavo::gpu::sm80 {

/// A channel's first scale. Channels past the last have its scales.
template <class Scale>
__device__ __forceinline__ const Scale* channel_scales(const Scales& scales, const plan::Tile& tile,
                                                       int channel) {
  const int row = scales.channels_per_block.quotient(min(channel, scales.channels - 1));
  return element<Scale>(scales.weights, row, 0) + tile.expert * scales.expert_stride;
}

/// Brings a stage `count` scales for each of a warp's channels, one for each equal share of its
/// depth. A lane loads one channel's, and reads those of four.
class ScaleLoader {
 public:
  __device__ ScaleLoader(const Scales& scales, int count, const plan::Tile& tile,
                         const ThreadCoords& thread)
      : scales_(scales),
        count_(count),
        source_(
            kept(channel_scales<float>(scales, tile, thread.first_channel(tile) + thread.lane))),
        load_offset_(4 * thread.lane),
        read_offset_(thread.lane % 4 * count / 4 * kShareBytes + thread.row() * sizeof(Quad)) {}

  __device__ int count() const { return count_; }

  __device__ void load(std::uint32_t place, int block, int share, bool enabled = true) const {
    // A share past the end of K holds zeros, so any scale will do.
    const unsigned col = min(scales_.steps_per_scale.quotient(block * count_ + share),
                             static_cast<int>(scales_.weights.cols) - 1);
    const float* source = source_ + col * scales_.weights.col_stride;
    if (enabled) ptx::load_word(place + load_offset_ + share * kShareBytes, source);
  }

  /// For the thread's four channels, and its quarter of the stage's depth.
  __device__ Quad read(std::uint32_t place) const {
    return count_ > 0 ? shared_at<Quad>(place + read_offset_) : Quad{{1, 1, 1, 1}};
  }

 private:
  static constexpr int kShareBytes = 4 * kWarpChannels;

  const Scales& scales_;
  int count_;
  const float* source_;
  std::uint32_t load_offset_;
  std::uint32_t read_offset_;
};

}  // namespace octavo::gpu::sm80

// What turns a consumer's sums into results.
#pragma once

#include "cuda/sm90/moe/shared.cuh"

namespace octavo::gpu::tiled {

/// A lane has two channels in each half of the tile.
inline constexpr int kLaneChannels = 4;

/// From the lane's first channel to another.
__device__ __forceinline__ constexpr int lane_channel(int i) {
  return i / 2 * kHalfChannels + i % 2 * 8;
}

class Factors {
 public:
  /// Only after the tile's first stage, with which they arrive. `unit` is what the sums count.
  __device__ Factors(const Product& product, const Assignment& job, const JobFactors& staged,
                     const Thread& thread, float unit)
      : rows_(staged.rows + thread.col()) {
    const int first = thread.warp * kWarpRows + thread.row();
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      scales[i] =
          product.streams_scales ? unit : staged.channel_scales[first + lane_channel(i)] * unit;
    }
    if (product.bias.data == nullptr) return;
    with_float_type(product.bias.dtype, [&]<class Bias>(Bias) {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        const int channel = product.nearest_channel(job.part, first + lane_channel(i));
        biases[i] = static_cast<float>(*element<Bias>(product.bias, job.rows.expert, channel));
      }
    });
  }

  /// For the row so many after the lane's first.
  __device__ RowFactor of_row(int row) const { return rows_[row]; }

  float scales[kLaneChannels];
  float biases[kLaneChannels] = {};

 private:
  const RowFactor* rows_;
};

}  // namespace octavo::gpu::tiled

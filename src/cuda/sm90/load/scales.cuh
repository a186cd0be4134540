// How the scale warp brings float scales into the pipeline, a slot at a time.
//
// cp.async takes any strides, but each one holds up the tensor cores for about 7 cycles. So TMA
// brings an unswapped tile's token scales wherever it can read them.
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/pipeline/pipeline.cuh"

namespace octavo::gpu::sm90 {

/// Steps past the end of K multiply zeros, so any finite scale will do.
__device__ __forceinline__ int scale_column(const Scales& scales, int step) {
  return min(scales.steps_per_scale.quotient(step), static_cast<int>(scales.weights.cols) - 1);
}

/// Channels past the edge borrow the last scale.
__device__ __forceinline__ const float* scale_row(const Scales& scales, const plan::Tile& tile,
                                                  int channel) {
  const int row = scales.channels_per_block.quotient(min(channel, scales.channels - 1));
  return element<float>(scales.weights, row, 0) + tile.expert * scales.expert_stride;
}

/// For a kernel that has no slots.
struct NoScales {
  __device__ NoScales(const Params& /*params*/, const Thread& /*thread*/) {}

  __device__ static std::uint32_t unit(std::uint32_t /*word*/) { return 0; }
  __device__ void start(const plan::Tile& /*tile*/) const {}
  __device__ void load(const plan::Tile& /*tile*/) const {}
};

template <class T>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const Params& params, const Thread& thread)
      : scales_(params.scales),
        pipeline_(params.ring, thread),
        lane_(thread.lane),
        step_(thread.lane % kStepsPerSlot),
        row_(thread.lane / kStepsPerSlot) {}

  /// What the slots hold where no scale changes along K.
  __device__ static std::uint32_t unit(std::uint32_t /*word*/) { return to_bits(1.0F); }

  /// Draws the first weight scales into L2 while the preceding kernel ends.
  __device__ void start(const plan::Tile& tile) const {
    if (has_token_box() && lane_ == 0) ptx::prefetch_map(&scales_.token_box);
    const int block = tile.first_block + lane_;
    if (block < tile.end_block) {
      ptx::prefetch_to_l2(channel_row(tile, 0) + scale_column(scales_, block * T::kStepsPerStage) *
                                                     scales_.weights.col_stride);
    }
  }

  __device__ void load(const plan::Tile& tile) {
    const float* tokens = token_row(tile, row_);
    const float* channels = channel_row(tile, row_);
    // A box must start on a 16-byte boundary, and is wasted on a few tokens.
    const bool fits_box = has_token_box() && tile.tokens > T::kTokens / 4 &&
                          tile.first_block * T::kStepsPerStage % 4 == 0;

#pragma unroll 1
    for (int block = tile.first_block; block < tile.end_block; block += T::kStagesPerSlot) {
      const int first_step = block * T::kStepsPerStage;
      const int stages = min(tile.end_block - block, T::kStagesPerSlot);
      const int column = scale_column(scales_, first_step + step_);
      // At the start a box would queue behind a whole ring of stages, and the tensor cores are
      // idle.
      const bool boxed = fits_box && started_;
      if (!started_) ptx::wait_for_prior_grid();
      started_ = true;
      if (boxed) {
        pipeline_.wait_to_overwrite_reads();
        fetch_token_box(tile, first_step);
      } else {
        pipeline_.wait_until_empty();
      }
      if (step_ < stages * T::kStepsPerStage) {
        if (T::kPromotes && !boxed) fetch_tokens(tokens, tile, column);
        fetch_channels(channels, tile, column);
      }
      ptx::arrive_after_words(pipeline_.full());
      pipeline_.advance();
      // Consumers reach a slot's later stages only through its first, whose barrier covers all.
#pragma unroll 1
      for (int stage = 1; stage < stages; ++stage, pipeline_.advance()) {
        pipeline_.wait_until_empty();
        ptx::arrive(pipeline_.full());
      }
    }
    pipeline_.end_tile();
  }

 private:
  static constexpr int kStepsPerSlot = T::kStepsPerSlot;
  static constexpr int kRowsPerCopy = kWarpSize / kStepsPerSlot;

  __device__ bool has_token_box() const { return !T::kSwapped && scales_.has_token_box; }

  /// A decoder finds its scales through a register, so the run need not be a constant.
  __device__ int channels_per_scale() const {
    return T::kDecodes ? 1 << scales_.log_channels_per_scale : T::kChannelsPerScale;
  }

  __device__ const float* token_row(const plan::Tile& tile, int place) const {
    return scales_.of_token(tile.first_token + place, tile.expert);
  }

  __device__ const float* channel_row(const plan::Tile& tile, int place) const {
    return scale_row(scales_, tile, tile.first_channel + place * channels_per_scale());
  }

  __device__ void fetch_token_box(const plan::Tile& tile, int first_step) const {
    if (!ptx::elect_one()) return;
    ptx::expect(pipeline_.full(), T::kTokens * kStepsPerSlot * sizeof(float));
    ptx::load_box(pipeline_.slot(), {&scales_.token_box, tile.first_token, first_step},
                  pipeline_.full(), ptx::cache_policy(false));
  }

  /// Tokens past the edge keep a stale scale, which reaches only results that are never stored.
  __device__ void fetch_tokens(const float* first_row, const plan::Tile& tile, int column) const {
    const std::int64_t offset = column * scales_.tokens.col_stride;
    const std::int64_t pitch = kRowsPerCopy * scales_.tokens.row_stride;
    const float* source = first_row + offset;
    if (scales_.tokens_per_block.value() > 1) {
#pragma unroll 1
      for (int i = row_; i < tile.tokens; i += kRowsPerCopy) {
        ptx::load_word(pipeline_.token_scale(i, step_), token_row(tile, i) + offset);
      }
    } else if (tile.tokens == T::kTokens) {
#pragma unroll
      for (int i = 0; i < T::kTokens; i += kRowsPerCopy, source += pitch) {
        ptx::load_word(
            pipeline_.token_scale(row_ + i % 8, step_) + i / 8 * 8 * Pipeline<T>::kTokenStride,
            source);
      }
    } else {
#pragma unroll 1
      for (int i = row_; i < tile.tokens; i += kRowsPerCopy, source += pitch) {
        ptx::load_word(pipeline_.token_scale(i, step_), source);
      }
    }
  }

  /// `first_row` is this lane's first row of scales, which in most kernels is its only one.
  __device__ void fetch_channels(const float* first_row, const plan::Tile& tile, int column) const {
    constexpr int kMost = T::kChannels / T::kChannelsPerScale;
    const int count = T::kDecodes ? T::kChannels >> scales_.log_channels_per_scale : kMost;
    float* slot = pipeline_.channel_scales(step_) + row_;
    const std::int64_t offset = column * scales_.weights.col_stride;
    const float* source = first_row + offset;
    if (T::kChannelsPerScale == 1 && count == kMost && scales_.channels_per_block.value() == 1 &&
        tile.first_channel + T::kChannels <= scales_.channels) {
      return fetch_every_channel(source);
    }
    if (row_ < count) ptx::load_word(slot, source);
    if constexpr (kMost > kRowsPerCopy) {
#pragma unroll 1
      for (int i = kRowsPerCopy; row_ + i < count; i += kRowsPerCopy) {
        ptx::load_word(slot + i, channel_row(tile, row_ + i) + offset);
      }
    }
  }

  /// A scale for each channel is too many to look up one by one. `source` is this lane's first.
  __device__ void fetch_every_channel(const float* source) const {
    float* slot = pipeline_.channel_scales(step_);
    if (scales_.has_channel_chunks) {
      const int first = 4 * row_;
#pragma unroll
      for (int i = 0; i < T::kChannels; i += 4 * kRowsPerCopy) {
        ptx::load_chunk(ptx::shared_address(slot + first + i), source - row_ + first + i);
      }
      return;
    }
    const std::int64_t pitch = kRowsPerCopy * scales_.weights.row_stride;
#pragma unroll 8
    for (int i = 0; i < T::kChannels; i += kRowsPerCopy, source += pitch) {
      ptx::load_word(slot + row_ + i, source);
    }
  }

  const StreamedScales& scales_;
  Pipeline<T> pipeline_;
  bool started_ = false;
  int lane_;
  int step_;  ///< This lane's step within a slot. Neighbouring lanes read neighbouring scales.
  int row_;   ///< This lane's row within one copy instruction.
};

}  // namespace octavo::gpu::sm90

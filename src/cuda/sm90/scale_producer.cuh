// The warp that brings scales into the pipeline, a slot at a time.
//
// cp.async takes any strides, but each one holds up the tensor cores for about 7 cycles. So TMA
// brings an unswapped tile's token scales wherever it can read them.
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class ScaleProducer {
 public:
  __device__ ScaleProducer(const Scales& scales, const CUtensorMap* token_map, const Ring& ring,
                           const Seat& seat)
      : scales_(scales),
        token_map_(token_map),
        pipeline_(ring, seat),
        lane_(seat.lane),
        step_(seat.lane % kStepsPerSlot),
        row_(seat.lane / kStepsPerSlot) {}

  /// Draws the first weight scales into L2 while the preceding kernel ends.
  __device__ void start(const plan::Tile& tile) const {
    if (token_map_ != nullptr && lane_ == 0) ptx::prefetch_map(token_map_);
    const int block = tile.first_block + lane_;
    if (block < tile.end_block) {
      ptx::prefetch_to_l2(channel_row(tile, 0) +
                          column_of(block * T::kStepsPerStage) * scales_.weights.col_stride);
    }
  }

  __device__ void load(const plan::Tile& tile) {
    const float* tokens = token_row(tile.first_token + row_);
    const float* channels = channel_row(tile, row_ * T::kChannelsPerScale);
    // A box must start on a 16-byte boundary, and is wasted on a few tokens.
    const bool fits_box = token_map_ != nullptr && tile.tokens > T::kTokens / 4 &&
                          tile.first_block * T::kStepsPerStage % 4 == 0;

#pragma unroll 1
    for (int block = tile.first_block; block < tile.end_block; block += T::kStagesPerSlot) {
      const int first_step = block * T::kStepsPerStage;
      const int stages = min(tile.end_block - block, T::kStagesPerSlot);
      const int column = column_of(first_step + step_);
      // At the start a box would queue behind a whole ring of codes, and the tensor cores are idle.
      const bool boxed = fits_box && started_;
      if (!started_) ptx::wait_for_prior_grid();
      started_ = true;
      pipeline_.wait_until_empty();
      if (boxed) fetch_token_box(tile, first_step);
      if (step_ < stages * T::kStepsPerStage) {
        if (!boxed) fetch_tokens(tokens, tile, column);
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

  /// Steps past the end of K multiply zeros, so any finite scale will do.
  __device__ int column_of(int step) const {
    return min(scales_.steps_per_scale.quotient(step), static_cast<int>(scales_.weights.cols) - 1);
  }

  __device__ const float* token_row(int token) const {
    return element<float>(scales_.tokens, scales_.tokens_per_block.quotient(token), 0);
  }

  /// Channels past the edge borrow the last scale.
  __device__ const float* channel_row(const plan::Tile& tile, int offset) const {
    const int channel = tile.first_channel + offset;
    const int row = scales_.channels_per_block.quotient(min(channel, scales_.channels - 1));
    return element<float>(scales_.weights, row, 0) + tile.expert * scales_.expert_stride;
  }

  __device__ void fetch_token_box(const plan::Tile& tile, int first_step) const {
    if (!ptx::elect_one()) return;
    ptx::expect(pipeline_.full(), T::kTokens * kStepsPerSlot * sizeof(float));
    ptx::load_box(pipeline_.slot(), {token_map_, tile.first_token, first_step}, pipeline_.full(),
                  ptx::cache_policy(false));
  }

  /// Tokens past the edge keep a stale scale, which reaches only results that are never stored.
  __device__ void fetch_tokens(const float* first_row, const plan::Tile& tile, int column) const {
    const std::int64_t offset = column * scales_.tokens.col_stride;
    const std::int64_t pitch = kRowsPerCopy * scales_.tokens.row_stride;
    const float* source = first_row + offset;
    if (scales_.tokens_per_block.value() > 1) {
#pragma unroll 1
      for (int i = row_; i < tile.tokens; i += kRowsPerCopy) {
        ptx::load_word(pipeline_.token_scale(i, step_), token_row(tile.first_token + i) + offset);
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
    constexpr int kCount = T::kChannels / T::kChannelsPerScale;
    float* slot = pipeline_.channel_scales(step_);
    const std::int64_t offset = column * scales_.weights.col_stride;
    if (row_ < kCount) ptx::load_word(slot + row_, first_row + offset);
    if constexpr (kCount > kRowsPerCopy) {
#pragma unroll 1
      for (int i = row_ + kRowsPerCopy; i < kCount; i += kRowsPerCopy) {
        ptx::load_word(slot + i, channel_row(tile, i * T::kChannelsPerScale) + offset);
      }
    }
  }

  const Scales& scales_;
  const CUtensorMap* token_map_;  ///< May be null.
  Pipeline<T> pipeline_;
  bool started_ = false;
  int lane_;
  int step_;  ///< This lane's step within a slot. Neighbouring lanes read neighbouring scales.
  int row_;   ///< This lane's row within one copy instruction.
};

}  // namespace octavo::gpu::sm90

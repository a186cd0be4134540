// The warp that brings scales into the pipeline. It uses cp.async, which unlike TMA takes any
// strides. Its work slows the consumers measurably, so it works out addresses once a tile and
// fetches several steps at a time.
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class ScaleProducer {
 public:
  __device__ ScaleProducer(const Scales& scales, const Ring& ring, const Seat& seat)
      : scales_(scales),
        pipeline_(ring, seat),
        lane_(seat.lane),
        ahead_(seat.lane % kSteps),
        row_(seat.lane / kSteps) {}

  /// Waits for the preceding kernel, and meanwhile draws the first weight scales into L2.
  __device__ void start(const plan::Tile& tile) const {
    const int block = tile.first_block + lane_;
    if (block < tile.end_block) {
      ptx::prefetch_to_l2(channel_row(tile, 0) +
                          column_of(block * T::kStepsPerStage) * scales_.weights.col_stride);
    }
    ptx::wait_for_prior_grid();
  }

  __device__ void load(const plan::Tile& tile) {
    const float* tokens = token_row(tile.first_token + row_);
    const float* channels = channel_row(tile, row_ * T::kChannelsPerScale);

    for (int block = tile.first_block; block < tile.end_block; ++block, pipeline_.advance()) {
      // Consumers reach a fetch's later stages only through its first, whose barrier covers all.
      // Its slots are free a stage before that one is, which gives it a head start.
      if ((block - tile.first_block) % kStagesPerFetch == 0) {
        const int step = block * T::kStepsPerStage + ahead_;
        if (step < tile.end_block * T::kStepsPerStage) {
          float* slot = pipeline_.scales(ahead_);
          const int column = column_of(step);
          fetch_tokens(slot, tokens, tile, column);
          fetch_channels(slot + T::kTokens, channels, tile, column);
        }
        pipeline_.wait_until_empty();
        ptx::arrive_after_words(pipeline_.full());
      } else {
        pipeline_.wait_until_empty();
        ptx::arrive(pipeline_.full());
      }
    }
  }

 private:
  static constexpr int kSteps = plan::kScaleStepsPerFetch;
  static constexpr int kStagesPerFetch = kSteps / T::kStepsPerStage;
  static constexpr int kRowsPerCopy = kWarpSize / kSteps;

  /// Steps past the end of K multiply zeros, and borrow the last scale.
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

  /// Tokens past the edge keep a stale scale, which reaches only results that are never stored.
  __device__ void fetch_tokens(float* slot, const float* first_row, const plan::Tile& tile,
                               int column) const {
    const std::int64_t offset = column * scales_.tokens.col_stride;
    const std::int64_t pitch = kRowsPerCopy * scales_.tokens.row_stride;
    const float* source = first_row + offset;
    if (scales_.tokens_per_block.value() > 1) {
#pragma unroll 1
      for (int i = row_; i < tile.tokens; i += kRowsPerCopy) {
        ptx::load_word(slot + i, token_row(tile.first_token + i) + offset);
      }
    } else if (tile.tokens == T::kTokens) {
#pragma unroll
      for (int i = 0; i < T::kTokens; i += kRowsPerCopy, source += pitch) {
        ptx::load_word(slot + row_ + i, source);
      }
    } else {
#pragma unroll 1
      for (int i = row_; i < tile.tokens; i += kRowsPerCopy, source += pitch) {
        ptx::load_word(slot + i, source);
      }
    }
  }

  /// `first_row` is this lane's first row of scales, which in most kernels is its only one.
  __device__ void fetch_channels(float* slot, const float* first_row, const plan::Tile& tile,
                                 int column) const {
    constexpr int kCount = T::kChannels / T::kChannelsPerScale;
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
  Pipeline<T> pipeline_;
  int lane_;
  int ahead_;  ///< This lane's step within a fetch. Neighbouring lanes read neighbouring scales.
  int row_;    ///< This lane's row within one copy instruction.
};

}  // namespace octavo::gpu::sm90

// The thread that brings tokens and weights into the pipeline, by TMA.
#pragma once

#include <type_traits>

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/load/tile_source.cuh"
#include "cuda/sm90/pipeline/pipeline.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class OperandLoader {
 public:
  __device__ OperandLoader(const DenseParams& params, const Thread& thread)
      : params_(params), pipeline_(params.ring, thread) {}

  /// Draws in the first weights while the preceding kernel ends. Memory would otherwise stand idle
  /// between the two kernels.
  __device__ void start(const plan::Tile& tile) {
    const Sources sources = sources_of(tile);
    sources.weights.prefetch_map();
    sources.tokens.prefetch_map();
    const int blocks = tile.blocks();
    preloaded_ = min(blocks, params_.preload_blocks);
    load_first_stages(sources.weights, tile,
                      [](const Pipeline<T>& stage) { return stage.weights(); });
#pragma unroll 1
    for (int i = preloaded_; i < min(blocks, params_.prefetch_blocks); ++i) {
      sources.weights.prefetch(tile.first_block + i);
    }
    if (preloaded_ == 0) return;
    ptx::wait_for_prior_grid();
    pipeline_ = load_first_stages(sources.tokens, tile, [&](const Pipeline<T>& stage) {
      ptx::arrive_expecting(stage.full(), sources.weights.bytes() + sources.tokens.bytes());
      return stage.tokens();
    });
  }

  /// The choice of copies is made outside the loop, which must keep up with the smallest tiles.
  __device__ void load(plan::Tile tile) {
    tile.first_block += preloaded_;
    preloaded_ = 0;
    const Sources sources = sources_of(tile);
    if constexpr (!T::kSplits) {
      if (sources.tokens.multicast()) return stream<true, false>(sources, tile);
      if (sources.weights.multicast()) return stream<false, true>(sources, tile);
    }
    stream<false, false>(sources, tile);
  }

  /// The next kernel is admitted only now, so that its prefetch follows this one's last loads.
  __device__ void finish() {
    ptx::admit_next_grid();
    pipeline_.drain();
  }

 private:
  struct Sources {
    std::conditional_t<T::kQuantizes, NoSource, TokenSource<T>> tokens;
    WeightSource<T> weights;
  };

  __device__ Sources sources_of(const plan::Tile& tile) const {
    return {{params_.tokens, tile.first_token, 0, false},
            {params_.weights, tile.first_channel, 0, params_.weights_read_once}};
  }

  /// One operand of the preloaded stages, which nothing has used yet. Returns the stage after them.
  __device__ Pipeline<T> load_first_stages(const auto& source, const plan::Tile& tile,
                                           auto open) const {
    Pipeline<T> stage = pipeline_;
#pragma unroll 1
    for (int i = 0; i < preloaded_; ++i, stage.advance()) {
      if (!T::kSplits && source.multicast()) {
        source.template load<true>(open(stage), tile.first_block + i, stage.full());
      } else {
        source.template load<false>(open(stage), tile.first_block + i, stage.full());
      }
    }
    return stage;
  }

  template <bool kMulticastTokens, bool kMulticastWeights>
  __device__ void stream(const Sources& sources, const plan::Tile& tile) {
    const auto& [tokens, weights] = sources;
    ptx::wait_for_prior_grid();  // As late as can be: all that follows it delays the first load.
#pragma unroll 1
    for (int block = tile.first_block; block < tile.end_block; ++block, pipeline_.advance()) {
      if constexpr (T::kDecodes) {
        pipeline_.wait_to_overwrite_reads();
      } else {
        pipeline_.wait_until_empty();
      }
      weights.template load<kMulticastWeights>(pipeline_.weights(), block, pipeline_.full());
      tokens.template load<kMulticastTokens>(pipeline_.tokens(), block, pipeline_.full());
      ptx::arrive_expecting(pipeline_.full(), weights.bytes() + tokens.bytes());
    }
  }

  const DenseParams& params_;
  Pipeline<T> pipeline_;
  int preloaded_ = 0;  ///< Blocks of the next tile that are on their way.
};

}  // namespace octavo::gpu::sm90

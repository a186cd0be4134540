// The thread that brings a group's tokens and weights into the pipeline, by TMA.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/load/tile_source.cuh"
#include "cuda/sm90/pipeline/pipeline.cuh"
#include "cuda/sm90/pipeline/tile_queue.cuh"

namespace octavo::gpu::sm90 {

/// Tokens come in the smallest box that holds them, or in two if they exceed an MMA tile. A box may
/// reach into the next group: those rows affect only results that are never stored.
template <class T>
class GroupedOperandLoader {
 public:
  __device__ GroupedOperandLoader(const GroupedParams& params, const Thread& thread)
      : params_(params), pipeline_(params.ring, thread) {}

  /// The choice of copies is made outside the loop, which must keep up with the narrowest tiles.
  __device__ void load(const plan::Tile& tile, const TileQueue& queue) {
    if (tile.tokens <= kMmaRows) return stream<Boxes::one>(tile, queue);
    if (params_.ring.sharers == 1) return stream<Boxes::two>(tile, queue);
    stream<Boxes::one_each>(tile, queue);
  }

  __device__ void finish() {
    ptx::admit_next_grid();
    pipeline_.drain();
  }

 private:
  enum class Boxes : std::uint8_t { one, two, one_each /* of a pair, for both */ };

  template <Boxes kTokens>
  __device__ void stream(const plan::Tile& tile, const TileQueue& queue) {
    constexpr int kBoxes = kTokens == Boxes::one ? 1 : 2;
    int box = 0;
    int rows = token_box_rows(0);
#pragma unroll
    for (int i = 1; i < kTokenBoxCount; ++i) {
      if (kBoxes * token_box_rows(i - 1) < tile.tokens) {
        box = i;
        rows = token_box_rows(i);
      }
    }
    const CUtensorMap* map = &params_.token_boxes[box];
    const WeightSource<T> weights(params_.weights, tile.first_channel, tile.expert,
                                  tile.weights_read_once);
    const std::uint64_t policy = ptx::cache_policy(false);
    const int own_row = cluster_rank(params_.ring) * rows;
    // Late enough that tiles start in the order of their work indices, and soon enough to hide the
    // draw.
    constexpr int kStagesOfNotice = 6;
    const int late = max(tile.first_block, tile.end_block - kStagesOfNotice);
    const int asking = cluster_rank(params_.ring) == 0 ? late : tile.end_block;

#pragma unroll 1
    for (int block = tile.first_block; block < tile.end_block; ++block, pipeline_.advance()) {
      if (block == asking) queue.want_next();
      pipeline_.wait_until_empty();
      weights.template load<false>(pipeline_.weights(), block, pipeline_.full());
      const auto from = [&](int row) {
        return ptx::BoxAt{map, tile.first_token + row, block * T::kDepth};
      };
      if constexpr (kTokens == Boxes::one_each) {
        ptx::load_box_for_pair(pipeline_.tokens() + own_row * kBankBytes, from(own_row),
                               pipeline_.full(), policy);
      } else {
#pragma unroll
        for (int i = 0; i < kBoxes; ++i) {
          ptx::load_box(pipeline_.tokens() + i * rows * kBankBytes, from(i * rows),
                        pipeline_.full(), policy);
        }
      }
      ptx::arrive_expecting(pipeline_.full(), weights.bytes() + kBoxes * rows * kBankBytes);
    }
  }

  const GroupedParams& params_;
  Pipeline<T> pipeline_;
};

}  // namespace octavo::gpu::sm90

// The thread that brings FP8 codes into the pipeline, by TMA.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace octavo::gpu::sm90 {

/// This block's part in loading one operand of a tile that is `kRows` tall.
template <int kRows>
class TileSource {
 public:
  /// A tile beyond the edge, which only completes a pair, loads the last real one again.
  __device__ TileSource(const Operand& operand, int first_row)
      : whole_(first_row < operand.whole_below),
        multicast_(operand.multicast && whole_),
        own_row_(multicast_ ? static_cast<int>(blockIdx.x % 2) * (kRows / 2) : 0),
        first_row_(whole_ ? first_row + own_row_ : operand.last_start),
        bytes_((whole_ ? kRows : operand.last_rows) * kBlockK),
        map_(whole_ ? &operand.whole : &operand.last),
        policy_(ptx::cache_policy(operand.read_once)) {}

  __device__ bool multicast() const { return multicast_; }

  /// What arrives in each stage, the peer's half included.
  __device__ int bytes() const { return bytes_; }

  __device__ void prefetch_map() const { ptx::prefetch_map(map_); }
  __device__ void prefetch(int block) const { ptx::prefetch_box_to_l2(box(block)); }

  template <bool kMulticast>
  __device__ void load(std::byte* stage, int block, ptx::Barrier* barrier) const {
    if constexpr (kMulticast) {
      ptx::load_box_for_pair(stage + own_row_ * kBlockK, box(block), barrier, policy_);
    } else {
      ptx::load_box(stage, box(block), barrier, policy_);
    }
  }

 private:
  __device__ ptx::BoxAt box(int block) const { return {map_, first_row_, block * kBlockK}; }

  bool whole_;
  bool multicast_;
  int own_row_;
  int first_row_;
  int bytes_;
  const CUtensorMap* map_;
  std::uint64_t policy_;
};

template <class T>
class CodeProducer {
 public:
  __device__ CodeProducer(const Inputs& inputs, const Seat& seat)
      : inputs_(inputs), pipeline_(inputs, seat) {}

  /// Waits for the preceding kernel, and meanwhile draws the first weights into L2. Memory would
  /// otherwise stand idle between the two kernels.
  __device__ void start(const plan::Tile& tile) const {
    const Sources sources = sources_of(tile);
    sources.weights.prefetch_map();
    sources.tokens.prefetch_map();
    const int end = min(tile.end_block, tile.first_block + inputs_.prefetch_blocks);
#pragma unroll 1
    for (int block = tile.first_block; block < end; ++block) sources.weights.prefetch(block);
    ptx::wait_for_prior_grid();
  }

  /// The choice of copies is made outside the loop, which must keep up with the smallest tiles.
  __device__ void load(const plan::Tile& tile) {
    const Sources sources = sources_of(tile);
    if constexpr (!T::kSwapped) {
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
    TileSource<T::kTokens> tokens;
    TileSource<T::kChannels> weights;
  };

  __device__ Sources sources_of(const plan::Tile& tile) const {
    return {{inputs_.tokens, tile.first_token}, {inputs_.weights, tile.first_channel}};
  }

  template <bool kMulticastTokens, bool kMulticastWeights>
  __device__ void stream(const Sources& sources, const plan::Tile& tile) {
    const auto& [tokens, weights] = sources;
#pragma unroll 1
    for (int block = tile.first_block; block < tile.end_block; ++block, pipeline_.advance()) {
      pipeline_.wait_until_empty();
      weights.template load<kMulticastWeights>(pipeline_.weights(), block, pipeline_.full());
      tokens.template load<kMulticastTokens>(pipeline_.tokens(), block, pipeline_.full());
      ptx::arrive_expecting(pipeline_.full(), weights.bytes() + tokens.bytes());
    }
  }

  const Inputs& inputs_;
  Pipeline<T> pipeline_;
};

}  // namespace octavo::gpu::sm90

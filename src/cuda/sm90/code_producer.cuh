// The warp that brings FP8 codes into the pipeline, by TMA.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class CodeProducer {
 public:
  __device__ CodeProducer(const Inputs& inputs, const Seat& seat)
      : inputs_(inputs),
        pipeline_(inputs, seat),
        token_policy_(ptx::cache_policy(inputs.tokens.read_once)),
        weight_policy_(ptx::cache_policy(inputs.weights.read_once)) {}

  /// Waits for the preceding kernel, and meanwhile draws the first weights into L2. Memory would
  /// otherwise stand idle between the two kernels.
  __device__ void start(const plan::Tile& tile) const {
    const Operand& weights = inputs_.weights;
    if (ptx::elect_one()) {
      ptx::prefetch_map(&inputs_.tokens.codes);
      ptx::prefetch_map(&weights.codes);
      const int row = tile.first_channel + first_own_row<T::kChannels>(weights);
      const int end = min(tile.end_block, tile.first_block + inputs_.prefetch_blocks);
      for (int block = tile.first_block; block < end; ++block) {
        ptx::prefetch_box_to_l2({&weights.codes, row, block * kBlockK});
      }
    }
    ptx::wait_for_prior_grid();
  }

  __device__ void load(const plan::Tile& tile) {
    for (int block = tile.first_block; block < tile.end_block; ++block, pipeline_.advance()) {
      pipeline_.wait_until_empty();
      if (ptx::elect_one()) {
        load_box<T::kChannels>(inputs_.weights, pipeline_.weights(), tile.first_channel, block,
                               weight_policy_);
        load_box<T::kTokens>(inputs_.tokens, pipeline_.tokens(), tile.first_token, block,
                             token_policy_);
        ptx::arrive_expecting(pipeline_.full(), T::kStageBytes);
      }
    }
  }

  /// The next kernel is admitted only now, so that its prefetch follows this one's last loads.
  __device__ void finish() {
    ptx::admit_next_grid();
    pipeline_.drain();
  }

 private:
  /// Where this block's half of a multicast tile begins.
  template <int kRows>
  __device__ static int first_own_row(const Operand& operand) {
    return !T::kSwapped && operand.multicast ? static_cast<int>(blockIdx.x % 2) * (kRows / 2) : 0;
  }

  template <int kRows>
  __device__ void load_box(const Operand& operand, std::byte* stage, int first_row, int block,
                           std::uint64_t policy) const {
    const int own = first_own_row<kRows>(operand);
    const ptx::BoxAt box{&operand.codes, first_row + own, block * kBlockK};
    if (!T::kSwapped && operand.multicast) {
      ptx::load_box_for_pair(stage + own * kBlockK, box, pipeline_.full(), policy);
    } else {
      ptx::load_box(stage, box, pipeline_.full(), policy);
    }
  }

  const Inputs& inputs_;
  Pipeline<T> pipeline_;
  std::uint64_t token_policy_;
  std::uint64_t weight_policy_;
};

}  // namespace octavo::gpu::sm90

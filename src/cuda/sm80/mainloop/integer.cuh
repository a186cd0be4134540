// Integer weights by INT8 tokens, which are read where they land. The sums are exact.
#pragma once

#include <cstdint>

#include "cuda/ptx/math.cuh"
#include "cuda/sm80/epilogue/finishers.cuh"
#include "cuda/sm80/load/fragments.cuh"
#include "cuda/sm80/load/rows.cuh"
#include "cuda/sm80/pipeline/ring.cuh"

namespace octavo::gpu::sm80 {

/// A stage's weights, as a thread hands them to mma.sync.
using Int8Operands = std::uint32_t[kMmaSteps][kHalves][4];

/// A warp's weights in one format: `load` copies them to its part of a stage, and `read` turns that
/// into `Int8Operands`.
template <Format kFormat>
class IntegerWeights;

template <class T>
class IntegerMainloop {
  using WeightSource = IntegerWeights<T::kFormat>;

 public:
  using Finisher = ScaleIntegers<WeightSource::kMayHaveZeros>;
  static constexpr bool kHoldsQuads = WeightSource::kHoldsQuads;

  __device__ IntegerMainloop(const Params& params, const plan::Tile& tile,
                             const ThreadCoords& thread)
      : inputs_(params.inputs),
        tokens_(token_loader<T>(params, tile, thread)),
        token_reader_(thread.lane),
        weights_(params.inputs, tile, thread) {
    prefetch_scales(params.inputs, tile, thread);
  }

  __device__ void multiply(Ring<T>& ring, Sums<T, int>& sums) const {
    ring.run(
        static_cast<int>(inputs_.tokens.cols),
        [&](auto whole) { load<whole.value>(ring.to_fill(), ring.block_to_load()); },
        [&] {
          // All of the oldest stage has landed, and no warp still reads the one to fill.
          __syncthreads();
          if (ring.has_block_to_load()) load<true>(ring.to_fill(), ring.block_to_load());
          if (ring.has_block()) add_stage(ring.oldest(), sums);
        });
  }

 private:
  template <bool kWhole>
  __device__ void load(const Stage& stage, int block) const {
    weights_.template load<kWhole>(stage.weights, block);
    tokens_.template load<kWhole>(stage.tokens, block);
  }

  __device__ void add_stage(const Stage& stage, Sums<T, int>& sums) const {
    Int8Operands weights;
    weights_.read(weights, stage.weights);
#pragma unroll
    for (int fragment = 0; fragment < T::kFragments; ++fragment) {
      std::uint32_t tokens[kMmaSteps][2];
      token_reader_.read(tokens, stage.tokens, fragment);
#pragma unroll
      for (int step = 0; step < kMmaSteps; ++step) {
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          ptx::mma_int8(sums[fragment][half], weights[step][half], tokens[step]);
        }
      }
    }
  }

  const Inputs& inputs_;
  TokenLoader<T> tokens_;
  TokenReader token_reader_;
  WeightSource weights_;
};

}  // namespace octavo::gpu::sm80

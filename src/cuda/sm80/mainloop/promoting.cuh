// Weights that are widened exactly, by bf16 or fp16 tokens as they are. A channel has one scale for
// each stage, which multiplies that stage's partial sums in fp32.
//
// Lanes take their runs along K as they do in `weight_only.cuh`.
#pragma once

#include <cstdint>

#include "cuda/sm80/epilogue/finishers.cuh"
#include "cuda/sm80/load/rows.cuh"
#include "cuda/sm80/load/runs.cuh"
#include "cuda/sm80/load/scales.cuh"
#include "cuda/sm80/mainloop/half_mma.cuh"
#include "cuda/sm80/pipeline/ring.cuh"

namespace octavo::gpu::sm80 {

template <class T>
class PromotingMainloop {
 public:
  using Finisher = AddBias<1>;
  static constexpr bool kHoldsQuads = true;

  __device__ PromotingMainloop(const Params& params, const plan::Tile& tile,
                               const ThreadCoords& thread)
      : inputs_(params.inputs),
        tokens_(token_loader<T>(params, tile, thread)),
        token_reader_(thread),
        weights_(params.inputs, tile, thread),
        scales_(params.inputs.scales, T::kStageScales, tile, thread),
        slice_(thread.slice) {}

  __device__ void multiply(Ring<T>& ring, Sums<T, float>& sums) {
    ring.run(
        static_cast<int>(inputs_.tokens.cols),
        [&](auto whole) { load<whole.value>(ring.to_fill(), ring.block_to_load()); },
        [&] {
          // All of the slice's oldest stage has landed, and no warp still reads the one to fill.
          // Slices do not wait for each other, so one can multiply while another stalls.
          ptx::wait_for_group<T::kSliceWarps * kWarpSize, kMostSlices>(slice_);
          if (ring.has_block_to_load()) load<true>(ring.to_fill(), ring.block_to_load());
          if (ring.has_block()) add_stage(ring.oldest(), sums);
        });
    restore_nans(sums);
  }

 private:
  static constexpr int kMostSlices = T::kResidentWarps / T::kSliceWarps;

  template <bool kWhole>
  __device__ void load(const Stage& stage, int block) const {
    weights_.template load<kWhole>(stage.weights, block);
    tokens_.template load<kWhole>(stage.tokens, block);
    scales_.load(stage.weights + T::kWeightCodeBytes, block, 0);
  }

  __device__ void add_stage(const Stage& stage, Sums<T, float>& sums) {
    const Quad scales = scales_.read(stage.weights + T::kWeightCodeBytes);
    Sums<T, float> partial = {};
#pragma unroll
    for (int segment = 0; segment < T::kSegments; ++segment) {
      std::uint32_t weights[kMmaSteps][kHalves][4];
      widen(weights, stage, segment);
#pragma unroll
      for (int fragment = 0; fragment < T::kFragments; ++fragment) {
#pragma unroll
        for (int chunk = 0; chunk < 2; ++chunk) {
          add_chunk<T>(partial[fragment], weights + 2 * chunk,
                       token_reader_.read(stage.tokens, segment * T::kFragments + fragment, chunk));
        }
        if (segment < T::kSegments - 1) continue;
#pragma unroll
        for (int i = 0; i < kHalves * 4; ++i) {
          float& sum = sums[fragment][i / 4][i % 4];
          sum = fmaf(partial[fragment][i / 4][i % 4], scales.values[i / 2], sum);
        }
      }
    }
  }

  /// The thread's channel `i` is its row `i % 2` in half `i / 2`.
  __device__ void widen(std::uint32_t (&weights)[kMmaSteps][kHalves][4], const Stage& stage,
                        int segment) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Run run = weights_.read(stage.weights, i, segment);
#pragma unroll
      for (int step = 0; step < kMmaSteps; ++step) {
        const WidenedWord pairs = wideners_[i].widen(run.words[step]);
        weights[step][i / 2][i % 2] = pairs.first;
        weights[step][i / 2][2 + i % 2] = pairs.second;
      }
    }
  }

  /// Four lanes share a channel's codes, and each holds some of its sums.
  __device__ void restore_nans(Sums<T, float>& sums) const {
    unsigned spoiled = 0;  // A bit for each of the thread's channels.
#pragma unroll
    for (int i = 0; i < 4; ++i) spoiled |= wideners_[i].has_met_nan() ? 1U << i : 0;
    spoiled |= __shfl_xor_sync(kAllLanes, spoiled, 1);
    spoiled |= __shfl_xor_sync(kAllLanes, spoiled, 2);
    if (spoiled == 0) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      scale_channel<T>(sums, i, (spoiled >> i & 1) != 0 ? from_bits(kFp32Magnitude) : 1);
    }
  }

  const Inputs& inputs_;
  TokenLoader<T> tokens_;
  TokenRunReader token_reader_;
  RunLoader<T> weights_;
  ScaleLoader scales_;
  int slice_;
  Widener<T::kFormat, T::kTokenType> wideners_[4];
};

}  // namespace octavo::gpu::sm80

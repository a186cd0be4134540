// Weights that are decoded and scaled in registers, by bf16 or fp16 tokens as they are.
//
// The order along K does not matter so long as both operands have the same. So a lane takes one
// run of 16 neighbouring values from each, and feeds four of them to each of a stage's four
// mma.sync steps. A run has one scale, so blocks of any multiple of 16 need no branch.
#pragma once

#include <cstdint>

#include "cuda/sm80/decode/scale_unit.hpp"
#include "cuda/sm80/epilogue/finishers.cuh"
#include "cuda/sm80/load/rows.cuh"
#include "cuda/sm80/load/runs.cuh"
#include "cuda/sm80/load/scales.cuh"
#include "cuda/sm80/mainloop/half_mma.cuh"
#include "cuda/sm80/pipeline/ring.cuh"

namespace octavo::gpu::sm80 {

template <class T>
class WeightOnlyMainloop {
 public:
  using Finisher = ScaleChannels;
  static constexpr bool kHoldsQuads = true;

  __device__ WeightOnlyMainloop(const Params& params, const plan::Tile& tile,
                                const ThreadCoords& thread)
      : inputs_(params.inputs),
        tokens_(token_loader<T>(params, tile, thread)),
        weights_(params.inputs, tile, thread),
        scales_(params.inputs.scales, params.layout.stage_scales, tile, thread),
        token_reader_(thread) {
    prefetch_scales(params.inputs, tile, thread);
  }

  __device__ void multiply(Ring<T>& ring, Sums<T, float>& sums) {
    ring.run(
        static_cast<int>(inputs_.tokens.cols),
        [&](auto whole) {
          load<whole.value>(ring.to_fill(), ring.block_to_load());
          load_other_scales(ring.to_fill(), ring.block_to_load());
        },
        [&] {
          // All of the oldest stage has landed, and no warp still reads the one to fill.
          __syncthreads();
          if (ring.has_block()) take_round(ring, sums);
        });
#pragma unroll
    for (int i = 0; i < 4; ++i) scale_channel<T>(sums, i, units_[i].value());
  }

 private:
  static constexpr int kMostReadAhead = 12;  ///< Fragments.

  using Decoder = RunDecoder<T::kFormat, T::kTokenType>;

  /// A negative block loads nothing. With no branch, this can fill the gaps between mma.syncs.
  template <bool kWhole>
  __device__ void load(const Stage& stage, int block) const {
    const bool enabled = block >= 0;
    weights_.template load<kWhole>(stage.weights, block, enabled);
    tokens_.template load<kWhole>(stage.tokens, block, enabled);
    scales_.load(stage.weights + T::kWeightCodeBytes, block, 0, enabled && scales_.count() > 0);
  }

  /// For blocks of scales that are narrower than a stage.
  __device__ void load_other_scales(const Stage& stage, int block) const {
#pragma unroll 1
    for (int share = 1; share < scales_.count(); ++share) {
      scales_.load(stage.weights + T::kWeightCodeBytes, block, share);
    }
  }

  /// One pass is enough, unless a channel's scales are far apart within the stage. The smaller
  /// ones' weights are then zeros in that pass, and have another.
  __device__ void take_round(const Ring<T>& ring, Sums<T, float>& sums) {
    const Stage stage = ring.oldest();
    if (ring.has_block_to_load()) load_other_scales(ring.to_fill(), ring.block_to_load());
    unsigned waiting = 0;  // A bit for each of the thread's channels.
    bool is_last = true;
#pragma unroll 1
    do {
      const Quad scales = scales_.read(stage.weights + T::kWeightCodeBytes);
      Quad factors;
#pragma unroll
      for (int i = 0; i < 4; ++i) factors.values[i] = units_[i].factor_for(scales.values[i]);
      if (!is_last || !all_in_window(factors)) {
        waiting = move_units(scales, is_last ? 0b1111 : waiting, factors, sums);
        is_last = __all_sync(kAllLanes, waiting == 0 ? 1 : 0) != 0;
      }
      __syncwarp();  // Keeps the compiler from reading the whole stage ahead of the loop.
      // As the block depends on the pass, its addresses take no registers until they are needed.
      const int block = is_last ? ring.block_to_load() : -1;
      add_pass(stage, factors, sums, [&] { load<true>(ring.to_fill(), block); });
    } while (!is_last);
  }

  __device__ static bool all_in_window(const Quad& factors) {
    float least = fabsf(factors.values[0]);
    float most = least;
#pragma unroll
    for (int i = 1; i < 4; ++i) {
      least = fminf(least, fabsf(factors.values[i]));
      most = fmaxf(most, fabsf(factors.values[i]));
    }
    const bool fits = least >= 1 / ScaleUnit::kWindow && most <= ScaleUnit::kWindow;
    return __all_sync(kAllLanes, fits ? 1 : 0) != 0;
  }

  /// Moves each channel's unit to the largest of its scales that are `due`, and gives factors to
  /// those that then fit. Returns the others.
  __device__ unsigned move_units(const Quad& scales, unsigned due, Quad& factors,
                                 Sums<T, float>& sums) {
    unsigned waiting = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = (due >> i & 1) != 0 ? ScaleUnit::finite_or_nan(scales.values[i]) : 0;
      // The four lanes that share a channel add to the same sums, so they must agree on its unit.
      float largest = fmaxf(fabsf(scale), fabsf(__shfl_xor_sync(kAllLanes, scale, 1)));
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, 2));
      scale_channel<T>(sums, i, units_[i].move_to(largest));
      const bool waits = units_[i].must_wait(scale);
      factors.values[i] = waits ? 0 : units_[i].factor_for(scale);
      waiting |= waits ? 1U << i : 0;
    }
    return waiting;
  }

  /// The thread's channel `i` is its row `i % 2` in half `i / 2`.
  __device__ void add_pass(const Stage& stage, const Quad& factors, Sums<T, float>& sums,
                           auto meanwhile) const {
    const auto decoder = [&](int i) {
      return Decoder(weights_.read(stage.weights, i), factors.values[i]);
    };
    const Decoder decoders[kHalves][2] = {{decoder(0), decoder(1)}, {decoder(2), decoder(3)}};
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      std::uint32_t weights[2][kHalves][4];  // For the two steps that a chunk of tokens feeds.
#pragma unroll
      for (int i = 0; i < 2 * kHalves * 4; ++i) {
        const int step = i / 8;
        const int half = i / 4 % 2;
        weights[step][half][i % 4] = decoders[half][i % 2].pair(4 * chunk + 2 * step + i % 4 / 2);
      }
#pragma unroll
      for (int fragment = 0; fragment < T::kFragments; ++fragment) {
        if (fragment == kMostReadAhead) __syncwarp();  // Or ptxas reads so far that it spills.
        add_chunk<T>(sums[fragment], weights, token_reader_.read(stage.tokens, fragment, chunk));
      }
      if (chunk == 0) meanwhile();
    }
  }

  const Inputs& inputs_;
  TokenLoader<T> tokens_;
  RunLoader<T> weights_;
  ScaleLoader scales_;
  TokenRunReader token_reader_;
  ScaleUnit units_[4];
};

}  // namespace octavo::gpu::sm80

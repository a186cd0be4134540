// From a token's sums for four neighbouring channels to its results.
//
// A finisher is made for the channels from `channel` on. Its `token_scale` is apart from its call
// so that a warp can load many tokens' scales at once.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/quad.cuh"
#include "cuda/sm80/load/scales.cuh"
#include "numeric/int8.hpp"

namespace octavo::gpu::sm80 {

/// The epilogue's scales are needed last, when nothing is left to hide a trip to memory.
__device__ __forceinline__ void prefetch_scales(const Inputs& inputs, const plan::Tile& tile,
                                                const ThreadCoords& thread) {
  const Scales& scales = inputs.scales;
  with_float_type(scales.weights.dtype, [&]<class Scale>(Scale) {
    ptx::prefetch_to_l2(
        channel_scales<Scale>(scales, tile, thread.first_channel(tile) + thread.lane));
  });
  if (scales.tokens.data == nullptr) return;
  const int token = tile.first_token + min(static_cast<int>(threadIdx.x), tile.tokens - 1);
  const ConstMatrix own = of_expert(scales.tokens, tile.expert, scales.token_gap);
  ptx::prefetch_to_l2(address_of(own, scales.tokens_per_block.quotient(token), 0));
}

template <class Scale>
__device__ __forceinline__ Quad load_scales(const Scales& scales, const plan::Tile& tile,
                                            int channel) {
  Quad quad;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    quad.values[i] = static_cast<float>(*channel_scales<Scale>(scales, tile, channel + i));
  }
  return quad;
}

/// For sums that the mainloop has scaled, but for `kFactor`.
template <int kFactor>
class AddBias {
 public:
  using Sum = float;
  static constexpr bool kScalesTokens = false;

  __device__ AddBias(const Params& params, const plan::Tile& /*tile*/, int channel)
      : biases_(load_quad(params.output.bias, channel, int8::kNoBias)) {}

  __device__ static float token_scale(const Scales& /*scales*/, int /*token*/, int /*expert*/) {
    return 1;
  }

  __device__ Quad operator()(Quad sums, int /*token*/, float /*token_scale*/) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.values[i] = fmaf(sums.values[i], kFactor, biases_.values[i]);
    return sums;
  }

 private:
  Quad biases_;
};

/// For unquantised tokens. The mainloop has applied the scales, unless a channel has only one.
class ScaleChannels {
 public:
  using Sum = float;
  static constexpr bool kScalesTokens = false;

  __device__ ScaleChannels(const Params& params, const plan::Tile& tile, int channel)
      : scales_(params.layout.stage_scales == 0
                    ? load_scales<float>(params.inputs.scales, tile, channel)
                    : Quad{{1, 1, 1, 1}}),
        biases_(load_quad(params.output.bias, channel, int8::kNoBias)) {}

  __device__ static float token_scale(const Scales& /*scales*/, int /*token*/, int /*expert*/) {
    return 1;
  }

  __device__ Quad operator()(Quad sums, int /*token*/, float /*token_scale*/) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums.values[i] = fmaf(sums.values[i], scales_.values[i], biases_.values[i]);
    }
    return sums;
  }

 private:
  Quad scales_;
  Quad biases_;
};

/// For FP8 codes' sums, which are `kFactor` times too small.
template <int kFactor>
class ScaleFloats {
 public:
  using Sum = float;
  static constexpr bool kScalesTokens = true;

  __device__ ScaleFloats(const Params& params, const plan::Tile& tile, int channel)
      : scales_(load_scales<float>(params.inputs.scales, tile, channel)),
        biases_(load_quad(params.output.bias, channel, int8::kNoBias)) {}

  __device__ static float token_scale(const Scales& scales, int token, int expert) {
    return *scales.of_token(token, expert);
  }

  __device__ Quad operator()(Quad sums, int /*token*/, float token_scale) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums.values[i] =
          fmaf(sums.values[i] * kFactor, scales_.values[i] * token_scale, biases_.values[i]);
    }
    return sums;
  }

 private:
  Quad scales_;
  Quad biases_;
};

/// For exact sums. Every back end gives these bits.
template <bool kMayHaveZeros>
class ScaleIntegers {
 public:
  using Sum = int;
  static constexpr bool kScalesTokens = true;

  __device__ ScaleIntegers(const Params& params, const plan::Tile& tile, int channel)
      : inputs_(params.inputs),
        scales_(with_float_type(
            inputs_.scales.weights.dtype,
            [&]<class Scale>(Scale) { return load_scales<Scale>(inputs_.scales, tile, channel); })),
        zeros_(kMayHaveZeros ? load_quad(zeros_of(inputs_, tile), channel, 0) : Quad{}),
        biases_(load_quad(params.output.bias, channel, int8::kNoBias)) {}

  __device__ static float token_scale(const Scales& scales, int token, int /*expert*/) {
    return load_float(scales.tokens, token, 0);
  }

  __device__ Quad operator()(const Pack<int, 4>& sums, int token, float token_scale) const {
    Quad results = biases_;
    if (kMayHaveZeros && inputs_.zeros.data != nullptr) {
      const float row_sum = load_float(inputs_.row_sums, token, 0);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        results.values[i] = int8::offset(zeros_.values[i], row_sum, biases_.values[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      results.values[i] =
          int8::result(sums.values[i], scales_.values[i], token_scale, results.values[i]);
    }
    return results;
  }

 private:
  __device__ static ConstMatrix zeros_of(const Inputs& inputs, const plan::Tile& tile) {
    return transposed(of_expert(inputs.zeros, tile.expert, inputs.scales.expert_stride));
  }

  const Inputs& inputs_;
  Quad scales_;
  Quad zeros_;
  Quad biases_;
};

}  // namespace octavo::gpu::sm80

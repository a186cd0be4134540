// 4-bit weights in records, by bf16 or fp16 tokens as they are.
//
// A stage is one record deep. The format's decoder turns a lane's words straight into mma.sync's
// operands, scaled for their groups, so one sum runs over all of K.
#pragma once

#include <cstdint>

#include "cuda/sm80/epilogue/finishers.cuh"
#include "cuda/sm80/load/fragments.cuh"
#include "cuda/sm80/load/records.cuh"
#include "cuda/sm80/load/rows.cuh"
#include "cuda/sm80/mainloop/half_mma.cuh"
#include "cuda/sm80/pipeline/ring.cuh"

namespace octavo::gpu::sm80 {

template <class T>
class RecordsMainloop {
 public:
  using Finisher = ScaleChannels;
  static constexpr bool kHoldsQuads = false;  ///< A record fixes a thread's channels.

  __device__ RecordsMainloop(const Params& params, const plan::Tile& tile,
                             const ThreadCoords& thread)
      : params_(params),
        thread_(thread),
        tokens_(token_loader<T>(params, tile, thread)),
        token_reader_(thread.lane),
        weights_(params.inputs, tile, thread),
        converter_(params.inputs.records) {
    prefetch_scales(params.inputs, tile, thread);
  }

  __device__ void multiply(Ring<T>& ring, Sums<T, float>& sums) const {
    const Inputs& inputs = params_.inputs;
    ring.fill(static_cast<int>(inputs.tokens.cols),
              [&](auto whole) { load<whole.value>(ring.to_fill(), ring.block_to_load()); });
    float unit = 1;
    // Only the rounds are compiled for each of the format's decoders.
    format::Codes<T::kFormat>::template with_decoder<T::kTokenType>(
        converter_.layout(), thread_.row(), [&](const auto& decoder) {
          unit = decoder.kUnit;
          ring.go_round([&] {
            // All of the slice's oldest stage has landed, and no warp still reads the one to fill.
            wait_for_slice();
            if (ring.has_block_to_load()) load<true>(ring.to_fill(), ring.block_to_load());
            if (ring.has_block()) add_stage(ring.oldest(), decoder, sums);
          });
        });
#pragma unroll
    for (int i = 0; i < 4; ++i) scale_channel<T>(sums, i, unit);
  }

 private:
  static_assert(T::kDepth == records::kCols && T::kDepth / T::kSegments == records::kHalfCols);

  __device__ void wait_for_slice() const {
    if (T::slice_warps(params_.layout) == 1) {
      __syncwarp();
    } else {
      __syncthreads();
    }
  }

  template <bool kWhole>
  __device__ void load(const Stage& stage, int block) const {
    weights_.load(stage.weights, block);
    tokens_.template load<kWhole>(stage.tokens, block);
  }

  __device__ void add_stage(const Stage& stage, const auto& decoder, Sums<T, float>& sums) const {
    converter_.convert(weights_, stage.weights, thread_.lane);
#pragma unroll
    for (int segment = 0; segment < T::kSegments; ++segment) {
      const LaneCodes codes[] = {weights_.codes(stage.weights, 0, segment),
                                 weights_.codes(stage.weights, 1, segment)};
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        records::StepOperands weights[kHalves];
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const auto* groups = ptx::shared_pointer<std::uint8_t>(
              weights_.groups(stage.weights, half) + converter_.shift());
          decoder.decode(codes[half].values[2 * step], codes[half].values[2 * step + 1],
                         decoder.read(groups, 2 * segment + step), weights[half]);
        }
#pragma unroll
        for (int fragment = 0; fragment < T::kFragments; ++fragment) {
          // Or ptxas reads so far ahead that it spills.
          if (fragment % 8 == 4) __syncwarp();
          std::uint32_t tokens[2][2];
          token_reader_.read(tokens, stage.tokens, segment * T::kFragments + fragment, 2 * step);
#pragma unroll
          for (int i = 0; i < 2 * kHalves; ++i) {
            add_product<T>(sums[fragment][i % kHalves], weights[i % kHalves][i / kHalves],
                           tokens[i / kHalves]);
          }
        }
      }
    }
  }

  const Params& params_;
  const ThreadCoords& thread_;
  TokenLoader<T> tokens_;
  TokenReader token_reader_;
  RecordLoader weights_;
  ScaleConverter<T> converter_;
};

}  // namespace octavo::gpu::sm80

// FP8 weights by FP8 tokens, which sm80 and sm86 must widen to fp16.
//
// Widening costs about as much as multiplying, so no code is widened twice. A warp widens its own
// weights into registers. It widens a share of the tokens into the slice's operand buffer, where
// each lane finds its operands whole.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/sm80/epilogue/finishers.cuh"
#include "cuda/sm80/load/fragments.cuh"
#include "cuda/sm80/load/rows.cuh"
#include "cuda/sm80/load/scales.cuh"
#include "cuda/sm80/mainloop/operand_buffer.cuh"
#include "cuda/sm80/pipeline/ring.cuh"

namespace octavo::gpu::sm80 {

template <class T>
class WideningMainloop {
 public:
  using Finisher =
      std::conditional_t<T::kScalesSums, AddBias<kSumsFactor>, ScaleFloats<kSumsFactor>>;
  static constexpr bool kHoldsQuads = true;

  __device__ WideningMainloop(const Params& params, const plan::Tile& tile,
                              const ThreadCoords& thread)
      : inputs_(params.inputs),
        tile_(tile),
        thread_(thread),
        tokens_(token_loader<T>(params, tile, thread)),
        weights_(weight_loader(params.inputs, tile, thread)),
        token_reader_(thread.lane),
        weight_reader_(thread.lane) {
    if constexpr (!T::kScalesSums) {
      prefetch_scales(params.inputs, tile, thread);
      return;
    }
    const Scales& scales = params.inputs.scales;
    const int token = tile.first_token + min(thread_.own_token<T>(), tile.tokens - 1);
    channel_scales_ =
        kept(channel_scales<float>(scales, tile, thread.first_channel(tile) + thread.lane));
    token_scales_ = kept(scales.of_token(token, tile.expert));
  }

  __device__ void multiply(Ring<T>& ring, Sums<T, float>& sums) const {
    ring.run(
        static_cast<int>(inputs_.tokens.cols),
        [&](auto whole) { load<whole.value>(ring.to_fill(), ring.block_to_load()); },
        [&] {
          // A warp reads only those parts of a stage that it loaded itself.
          __syncwarp();
          const Codes codes = read(ring.oldest());
          __syncwarp();  // No lane still reads it.
          if (ring.has_block_to_load()) load<true>(ring.to_fill(), ring.block_to_load());
          fill_buffer(codes, ring.buffer());
          if (ring.has_block() && has_channels()) add_buffer(codes, ring.buffer(), sums);
        });
  }

 private:
  static constexpr int kScaleSteps = T::kScaleSteps;
  static constexpr int kStepsPerScale = kMmaSteps / kScaleSteps;
  static constexpr bool kGrouped = T::kWork == Work::grouped;
  static constexpr int kAbreast = T::kAbreast;
  static constexpr int kChannelScales = T::kChannelsPerScale == 1 ? 2 * kHalves : 1;  // A thread's.

  /// Most experts fill only part of a tile. In a large tile the test also keeps ptxas from reading
  /// so far ahead that it runs out of registers.
  static constexpr bool kStopsEarly = kGrouped || (kAbreast < T::kFragments && T::kTokens >= 64);

  /// FP8 tensor cores keep too few bits for a running sum, even where no scale changes.
  static constexpr bool kHasPartialSums = T::kScalesSums || !kWidens;

  static_assert(T::kTurns * kMmaTokens <= kWarpSize, "Each token needs a lane.");
  static_assert(T::kFragments % kAbreast == 0);

  using TokenScales = Pack<float, kScaleSteps>;
  using Weights = Fp8Operand<4>[kMmaSteps][kHalves];

  /// What a thread takes from a stage.
  struct Codes {
    std::uint32_t tokens[T::kTurns][kMmaSteps][2];
    std::uint32_t weights[kMmaSteps][kHalves][4];
    TokenScales token_scales;
    float channel_scales[kScaleSteps][kChannelScales];
  };

  /// A step past the end of K adds zeros, so any scale will do.
  __device__ int scale_col(int block, int scale_step) const {
    const Scales& scales = inputs_.scales;
    const int col = scales.steps_per_scale.quotient(block * kScaleSteps + scale_step);
    return kScaleSteps == 1 ? col : min(col, static_cast<int>(scales.weights.cols) - 1);
  }

  __device__ static std::uint32_t channel_scale(std::uint32_t part, int scale_step, int channel) {
    return part + T::kWeightCodeBytes + 4 * (scale_step * kWarpChannels + channel);
  }

  __device__ bool has_turn(int turn) const {
    return T::kFragments % T::kSliceWarps == 0 || thread_.own_fragment<T>(turn) < T::kFragments;
  }

  __device__ bool owns_token() const {
    return T::kScalesSums && thread_.own_token<T>() < tile_.tokens;
  }
  __device__ std::uint32_t own_scales(std::uint32_t part) const {
    return part + T::kTokenCodeBytes + thread_.own_token<T>() * sizeof(TokenScales);
  }

  template <bool kWhole>
  __device__ void load(const Stage& stage, int block) const {
    weights_.template load<kWhole>(stage.weights, block);
    tokens_.template load<kWhole>(stage.tokens, block);
    const Scales& scales = inputs_.scales;
#pragma unroll
    for (int scale_step = 0; scale_step < T::kStageScales; ++scale_step) {
      const int col = scale_col(block, scale_step);
      ptx::load_word(channel_scale(stage.weights, scale_step, thread_.lane),
                     channel_scales_ + col * scales.weights.col_stride);
      if (owns_token()) {
        ptx::load_word(own_scales(stage.tokens) + 4 * scale_step,
                       token_scales_ + col * scales.tokens.col_stride);
      }
    }
  }

  __device__ bool has_channels() const {
    return thread_.first_channel(tile_) < inputs_.scales.channels;
  }
  __device__ bool has_fragment(int fragment) const { return fragment * kMmaTokens < tile_.tokens; }
  __device__ bool stops_at(int fragment) const {
    return kStopsEarly && fragment > 0 && !has_fragment(fragment);
  }

  __device__ Codes read(const Stage& stage) const {
    Codes codes{};
#pragma unroll
    for (int turn = 0; turn < T::kTurns; ++turn) {
      if (has_turn(turn))
        token_reader_.read(codes.tokens[turn], stage.tokens, thread_.own_fragment<T>(turn));
    }
    if (owns_token()) codes.token_scales = shared_at<TokenScales>(own_scales(stage.tokens));
#pragma unroll
    for (int step = 0; step < kMmaSteps; ++step) {
      weight_reader_.read(codes.weights[step], stage.weights, step);
    }
    // Where the warp has one scale, every lane reads the first copy, which saves a register.
    const int first_channel = kChannelScales == 1 ? 0 : 4 * thread_.row();
#pragma unroll
    for (int scale_step = 0; scale_step < T::kStageScales; ++scale_step) {
#pragma unroll
      for (int i = 0; i < kChannelScales; ++i) {
        codes.channel_scales[scale_step][i] =
            shared_at<float>(channel_scale(stage.weights, scale_step, first_channel + i));
      }
    }
    return codes;
  }

  /// Where multiplying takes long, slices are left to drift apart, so that one's loads meet
  /// another's arithmetic. Narrow tiles have too many slices to choose a barrier quickly.
  __device__ void wait_for_slice() const {
    if constexpr (T::kSliceWarps == 1) {
      __syncwarp();
    } else if constexpr (T::kTokens >= 64) {
      ptx::wait_for_group<T::kSliceWarps * kWarpSize, T::kResidentWarps / T::kSliceWarps>(
          thread_.slice);
    } else {
      __syncthreads();
    }
  }

  /// The buffer is laid out as a stage's part is, but with twice the room for codes.
  __device__ void fill_buffer(const Codes& codes, std::uint32_t buffer) const {
    wait_for_slice();  // No warp still reads the buffer.
    if (owns_token())
      shared_at<TokenScales>(own_scales(buffer + T::kTokenCodeBytes)) = codes.token_scales;
#pragma unroll
    for (int turn = 0; turn < T::kTurns; ++turn) {
      if (kGrouped ? !has_fragment(thread_.own_fragment<T>(turn)) : !has_turn(turn)) break;
#pragma unroll
      for (int step = 0; step < kMmaSteps; ++step) {
        TokenOperand tokens;
        tokens.set(codes.tokens[turn][step]);
        operand(buffer, thread_.own_fragment<T>(turn), step, thread_) = tokens;
      }
    }
    wait_for_slice();  // It is full.
  }

  /// Returns this operand, which is in `next`, and reads the one that follows it in its place.
  __device__ TokenOperand take(TokenOperand& next, std::uint32_t buffer, int fragment,
                               int step) const {
    const TokenOperand tokens = next;
    fragment += (step + 1) / kMmaSteps * kAbreast;
    if (fragment < T::kFragments) next = operand(buffer, fragment, (step + 1) % kMmaSteps, thread_);
    return tokens;
  }

  __device__ void add_buffer(const Codes& codes, std::uint32_t buffer, Sums<T, float>& sums) const {
    Weights weights;
    TokenOperand next[kAbreast];  // Read one step ahead.
#pragma unroll
    for (int i = 0; i < kAbreast; ++i) next[i] = operand(buffer, i, 0, thread_);
#pragma unroll
    for (int first = 0; first < T::kFragments; first += kAbreast) {
      if (stops_at(first)) break;
#pragma unroll
      for (int scale_step = 0; scale_step < kScaleSteps; ++scale_step) {
        float partial[kAbreast][kHalves][4] = {};
#pragma unroll
        for (int step = scale_step * kStepsPerScale; step < (scale_step + 1) * kStepsPerScale;
             ++step) {
          if (first == 0) {
            weights[step][0].set(codes.weights[step][0]);
            weights[step][1].set(codes.weights[step][1]);
          }
#pragma unroll
          for (int i = 0; i < kAbreast; ++i) {
            const TokenOperand tokens = take(next[i], buffer, first + i, step);
            auto& target = kHasPartialSums ? partial[i] : sums[first + i];
            mma(target[0], weights[step][0], tokens);
            mma(target[1], weights[step][1], tokens);
          }
        }
#pragma unroll
        for (int i = 0; i < kAbreast; ++i) {
          add_partial(sums[first + i], partial[i], codes, buffer, first + i, scale_step);
        }
      }
    }
  }

  __device__ void add_partial(float (&sums)[kHalves][4], const float (&partial)[kHalves][4],
                              const Codes& codes, std::uint32_t buffer, int fragment,
                              int scale_step) const {
    if constexpr (T::kScalesSums) {
      add_scaled(sums, partial, codes, buffer, fragment, scale_step);
    } else if constexpr (kHasPartialSums) {
#pragma unroll
      for (int i = 0; i < kHalves * 4; ++i) sums[i / 4][i % 4] += partial[i / 4][i % 4];
    }
  }

  __device__ void add_scaled(float (&sums)[kHalves][4], const float (&partial)[kHalves][4],
                             const Codes& codes, std::uint32_t buffer, int fragment,
                             int scale_step) const {
    const auto tokens = shared_at<Pack<float, 2 * kScaleSteps>>(
        buffer + 2 * T::kTokenCodeBytes +
        (fragment * kMmaTokens + thread_.col()) * sizeof(TokenScales));
#pragma unroll
    for (int i = 0; i < kHalves * 4; ++i) {
      const float scale = codes.channel_scales[scale_step][i / 2 % kChannelScales] *
                          tokens.values[i % 2 * kScaleSteps + scale_step];
      sums[i / 4][i % 4] = fmaf(partial[i / 4][i % 4], scale, sums[i / 4][i % 4]);
    }
  }

  const Inputs& inputs_;
  const plan::Tile& tile_;
  const ThreadCoords& thread_;
  TokenLoader<T> tokens_;
  WeightLoader weights_;
  TokenReader token_reader_;
  WeightReader weight_reader_;
  const float* token_scales_ = nullptr;
  const float* channel_scales_ = nullptr;
};

}  // namespace octavo::gpu::sm80

// A warp's share of an FP8 tile.
//
// Widening costs about as much as multiplying, so no code is widened twice. A warp widens its own
// weights into registers. It widens a share of the tokens into the slice's panel, where each lane
// finds its operands whole.
#pragma once

#include <cstdint>

#include "cuda/sm80/fp8_operands.cuh"
#include "cuda/sm80/ring.cuh"

namespace octavo::gpu::sm80 {

template <class T>
class Fp8Product : public Fp8Sums {
 public:
  __device__ Fp8Product(const Fp8Inputs& inputs, const plan::Tile& tile, const Seat& seat)
      : inputs_(inputs),
        tile_(tile),
        seat_(seat),
        tokens_(token_loader<T>(inputs.tokens, tile, seat)),
        weights_(weight_loader(inputs, tile, seat)),
        token_reader_(seat.lane),
        weight_reader_(seat.lane) {
    const Scales& scales = inputs.scales;
    const int channel = min(seat.first_channel(tile) + seat.lane, scales.channels - 1);
    const int token = tile.first_token + min(seat_.own_token<T>(), tile.tokens - 1);
    channel_scales_ =
        kept(element<float>(scales.weights, scales.channels_per_block.quotient(channel), 0) +
             tile.expert * scales.expert_stride);
    token_scales_ = kept(element<float>(scales.tokens, scales.tokens_per_block.quotient(token), 0));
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
          fill_panel(codes, ring.panel());
          if (ring.has_block() && has_channels()) add_panel(codes, ring.panel(), sums);
        });
  }

 private:
  static constexpr int kSteps = T::kScaleSteps;
  static constexpr int kStepDepths = kDepths / kSteps;
  static constexpr int kAbreast = T::kAbreast;
  static constexpr int kChannelScales = T::kChannelsPerScale == 1 ? 2 * kHalves : 1;  // A thread's.

  /// Most experts fill only part of a tile. In a large tile the test also keeps ptxas from reading
  /// so far ahead that it runs out of registers.
  static constexpr bool kStopsEarly = T::kGrouped || (kAbreast < T::kFragments && T::kTokens >= 64);

  static_assert(T::kTurns * kMmaTokens <= kWarpSize, "Each token needs a lane.");
  static_assert(T::kFragments % kAbreast == 0);

  using TokenScales = Pack<float, kSteps>;
  using Weights = Fp8Operand<4>[kDepths][kHalves];

  /// What a thread takes from a stage.
  struct Codes {
    std::uint32_t tokens[T::kTurns][kDepths][2];
    std::uint32_t weights[kDepths][kHalves][4];
    TokenScales token_scales;
    float channel_scales[kSteps][kChannelScales];
  };

  /// A step past the end of K adds zeros, so any scale will do.
  __device__ int scale_col(int block, int step) const {
    const Scales& scales = inputs_.scales;
    const int col = scales.steps_per_scale.quotient(block * kSteps + step);
    return kSteps == 1 ? col : min(col, static_cast<int>(scales.weights.cols) - 1);
  }

  __device__ static std::uint32_t channel_scale(std::uint32_t part, int step, int channel) {
    return part + T::kWeightCodeBytes + 4 * (step * kWarpChannels + channel);
  }

  __device__ bool has_turn(int turn) const {
    return T::kFragments % T::kSliceWarps == 0 || seat_.own_fragment<T>(turn) < T::kFragments;
  }

  __device__ bool owns_token() const { return seat_.own_token<T>() < tile_.tokens; }
  __device__ std::uint32_t own_scales(std::uint32_t part) const {
    return part + T::kTokenCodeBytes + seat_.own_token<T>() * sizeof(TokenScales);
  }

  template <bool kWhole>
  __device__ void load(const Stage& stage, int block) const {
    weights_.template load<kWhole>(stage.weights, block);
    tokens_.template load<kWhole>(stage.tokens, block);
    const Scales& scales = inputs_.scales;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int col = scale_col(block, step);
      ptx::load_word(channel_scale(stage.weights, step, seat_.lane),
                     channel_scales_ + col * scales.weights.col_stride);
      if (owns_token()) {
        ptx::load_word(own_scales(stage.tokens) + 4 * step,
                       token_scales_ + col * scales.tokens.col_stride);
      }
    }
  }

  __device__ bool has_channels() const {
    return seat_.first_channel(tile_) < inputs_.scales.channels;
  }
  __device__ bool has_fragment(int fragment) const { return fragment * kMmaTokens < tile_.tokens; }

  __device__ Codes read(const Stage& stage) const {
    Codes codes{};
#pragma unroll
    for (int turn = 0; turn < T::kTurns; ++turn) {
      if (has_turn(turn))
        token_reader_.read(codes.tokens[turn], stage.tokens, seat_.own_fragment<T>(turn));
    }
    if (owns_token()) codes.token_scales = shared_at<TokenScales>(own_scales(stage.tokens));
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
      weight_reader_.read(codes.weights[depth], stage.weights, depth);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kChannelScales; ++i) {
        codes.channel_scales[step][i] =
            shared_at<float>(channel_scale(stage.weights, step, 4 * seat_.row() + i));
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
      ptx::wait_for_group<T::kSliceWarps * kWarpSize, T::kMostSlices>(seat_.slice);
    } else {
      __syncthreads();
    }
  }

  /// The panel is laid out as a stage's part is, but with twice the room for codes.
  __device__ void fill_panel(const Codes& codes, std::uint32_t panel) const {
    wait_for_slice();  // No warp still reads the panel.
    if (owns_token())
      shared_at<TokenScales>(own_scales(panel + T::kTokenCodeBytes)) = codes.token_scales;
#pragma unroll
    for (int turn = 0; turn < T::kTurns; ++turn) {
      if (T::kGrouped ? !has_fragment(seat_.own_fragment<T>(turn)) : !has_turn(turn)) break;
#pragma unroll
      for (int depth = 0; depth < kDepths; ++depth) {
        Tokens tokens;
        tokens.set(codes.tokens[turn][depth]);
        operand(panel, seat_.own_fragment<T>(turn), depth, seat_) = tokens;
      }
    }
    wait_for_slice();  // It is full.
  }

  /// Returns this operand, which is in `next`, and reads the one that follows it in its place.
  __device__ Tokens take(Tokens& next, std::uint32_t panel, int fragment, int depth) const {
    const Tokens tokens = next;
    fragment += (depth + 1) / kDepths * kAbreast;
    if (fragment < T::kFragments) next = operand(panel, fragment, (depth + 1) % kDepths, seat_);
    return tokens;
  }

  __device__ void add_panel(const Codes& codes, std::uint32_t panel, Sums<T, float>& sums) const {
    Weights weights;
    Tokens next[kAbreast];  // Read one depth ahead.
#pragma unroll
    for (int i = 0; i < kAbreast; ++i) next[i] = operand(panel, i, 0, seat_);
#pragma unroll
    for (int first = 0; first < T::kFragments; first += kAbreast) {
      if (kStopsEarly && first > 0 && !has_fragment(first)) break;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        float partial[kAbreast][kHalves][4] = {};
#pragma unroll
        for (int depth = step * kStepDepths; depth < (step + 1) * kStepDepths; ++depth) {
          if (first == 0) {
            weights[depth][0].set(codes.weights[depth][0]);
            weights[depth][1].set(codes.weights[depth][1]);
          }
#pragma unroll
          for (int i = 0; i < kAbreast; ++i) {
            const Tokens tokens = take(next[i], panel, first + i, depth);
            mma(partial[i][0], weights[depth][0], tokens);
            mma(partial[i][1], weights[depth][1], tokens);
          }
        }
#pragma unroll
        for (int i = 0; i < kAbreast; ++i)
          add_scaled(sums[first + i], partial[i], codes, panel, first + i, step);
      }
    }
  }

  __device__ void add_scaled(float (&sums)[kHalves][4], const float (&partial)[kHalves][4],
                             const Codes& codes, std::uint32_t panel, int fragment,
                             int step) const {
    const auto tokens = shared_at<Pack<float, 2 * kSteps>>(panel + 2 * T::kTokenCodeBytes +
                                                           (fragment * kMmaTokens + seat_.col()) *
                                                               sizeof(TokenScales));
#pragma unroll
    for (int i = 0; i < kHalves * 4; ++i) {
      const float scale =
          codes.channel_scales[step][i / 2 % kChannelScales] * tokens.values[i % 2 * kSteps + step];
      sums[i / 4][i % 4] = fmaf(partial[i / 4][i % 4], scale, sums[i / 4][i % 4]);
    }
  }

  const Fp8Inputs& inputs_;
  const plan::Tile& tile_;
  const Seat& seat_;
  RowLoader<T::kTurns, T::kSliceWarps> tokens_;
  WeightLoader weights_;
  TokenReader token_reader_;
  WeightReader weight_reader_;
  const float* token_scales_;
  const float* channel_scales_;
};

}  // namespace octavo::gpu::sm80

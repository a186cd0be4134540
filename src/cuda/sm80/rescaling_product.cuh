// A warp's share of a large FP8 tile, with no partial sums.
//
// The sums are kept in units of the current block's scales, so that mma.sync adds straight into
// them. Between blocks they are multiplied by the old scales over the new. That frees the registers
// to widen and load between the multiplications, and to keep every fragment's chain independent.
//
// A *round* multiplies one block, widens the next one's tokens into the other panel, and starts the
// loads that follow. Blocks are taken last first, so that only the first load can be short.
#pragma once

#include <cstdint>
#include <cuda/std/utility>

#include "cuda/sm80/fp8_operands.cuh"

namespace octavo::gpu::sm80 {

template <class T>
class RescalingProduct : public Fp8Sums {
 public:
  __device__ RescalingProduct(const Fp8Inputs& inputs, const plan::Tile& tile, const Seat& seat)
      : seat_(seat),
        steps_per_scale_(inputs.scales.steps_per_scale),
        tokens_(token_loader<T>(inputs.tokens, tile, seat)),
        weights_(weight_loader(inputs, tile, seat)),
        token_reader_(seat.lane),
        weight_reader_(seat.lane) {
    const Scales& scales = inputs.scales;
    const int token = tile.first_token + min(seat_.own_token<T>(), tile.tokens - 1);
    const int channel = min(seat.first_channel(tile), scales.channels - 1);
    const ConstMatrix& matrix = owns_token() ? scales.tokens : scales.weights;
    const int row = owns_token() ? scales.tokens_per_block.quotient(token)
                                 : scales.channels_per_block.quotient(channel);
    scales_ = kept(element<float>(matrix, row, 0));
    scale_stride_ = matrix.col_stride;
  }

  /// False if this thread met a scale that is not tame. The tile's sums are then worthless.
  /// There must be two blocks at least.
  __device__ bool multiply(int blocks, Sums<T, float>& sums) {
    std::uint32_t panel = seat_.shared;
    std::uint32_t other = seat_.shared + T::kPanelBytes;
    start(blocks - 1, panel, other);
#pragma unroll 1
    for (int block = blocks - 1; block >= 0; --block) {
      take_round(block, panel, other, sums);
      cuda::std::swap(panel, other);
    }
#pragma unroll
    for (int fragment = 0; fragment < T::kFragments; ++fragment) {
      rescale(sums[fragment], panel, fragment, weight_ratio_);
    }
    return tame_;
  }

 private:
  static constexpr int kOwnTokens = T::kTurns * kMmaTokens;
  static constexpr int kShares = 2 * T::kTurns;
  static_assert(kOwnTokens < kWarpSize && kOwnTokens * T::kSliceWarps == T::kTokens);

  /// Between any two such blocks, sums stay within fp32's range. A floor of 1e-10 is tame.
  __device__ static bool is_tame(float scale) {
    return fabsf(scale) >= 0x1p-43F && fabsf(scale) <= 0x1p5F;
  }

  __device__ std::uint32_t token_stage() const { return seat_.shared + 2 * T::kPanelBytes; }
  __device__ std::uint32_t weight_stage(int block) const {
    return token_stage() + T::kTokenCodeBytes +
           (2 * seat_.warp + (block & 1)) * T::kWeightCodeBytes;
  }

  /// The first lanes each see to one of the tokens that the warp loads, and the rest to its
  /// weights.
  __device__ bool owns_token() const { return seat_.lane < kOwnTokens; }

  __device__ float scale_of(int block) const {
    return __ldg(scales_ + steps_per_scale_.quotient(max(block, 0)) * scale_stride_);
  }

  __device__ static float* ratios(std::uint32_t panel) {
    return ptx::shared_pointer<float>(panel + 2 * T::kTokenCodeBytes);
  }

  /// Moves on to `block`, whose panel this is. The ratio after the last gives the true sums.
  __device__ void change_scale(int block, std::uint32_t panel) {
    // The quick division could miss 1, the same way in every block.
    const float quotient = scale_ == next_scale_ ? 1 : __fdividef(scale_, next_scale_);
    const float ratio = block < 0 ? scale_ : quotient;
    tame_ &= is_tame(next_scale_);
    scale_ = next_scale_;
    next_scale_ = scale_of(block - 1);
    if (owns_token()) ratios(panel)[seat_.own_token<T>()] = ratio;
    weight_ratio_ = __shfl_sync(kAllLanes, ratio, kOwnTokens);
  }

  __device__ void rescale(float (&sums)[kHalves][4], std::uint32_t panel, int fragment,
                          float weight_ratio) const {
    const auto tokens = *reinterpret_cast<const Pack<float, 2>*>(
        ratios(panel) + fragment * kMmaTokens + seat_.col());
#pragma unroll
    for (int i = 0; i < kHalves * 4; ++i) sums[i / 4][i % 4] *= tokens.values[i % 2] * weight_ratio;
  }

  /// A share is half of one of the warp's own fragments.
  __device__ void widen_share(int share, std::uint32_t stage, std::uint32_t panel) const {
    const int fragment = seat_.own_fragment<T>(share / 2);
    const int depth = share % 2 * 2;
    std::uint32_t codes[2][2];
    token_reader_.read(codes, stage, fragment, depth);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      Tokens tokens;
      tokens.set(codes[i]);
      operand(panel, fragment, depth + i, seat_) = tokens;
    }
  }

  __device__ static void wait_for_loads() {
    ptx::commit_loads();
    ptx::wait_for_loads_but<0>(0);
  }

  /// The first tokens land in the idle panel, so that the second need not wait for their stage.
  __device__ void start(int block, std::uint32_t panel, std::uint32_t other) {
    tokens_.template load<false>(other, block);
    weights_.template load<false>(weight_stage(block), block);
    tokens_.template load<true>(token_stage(), block - 1);
    scale_ = next_scale_ = scale_of(block);
    change_scale(block, panel);
    wait_for_loads();
    __syncwarp();
#pragma unroll
    for (int share = 0; share < kShares; ++share) widen_share(share, other, panel);
    __syncthreads();
  }

  /// What a round does for the next, at this *moment*: one fragment at one depth.
  __device__ void prepare(int moment, int block, std::uint32_t other) {
    constexpr int kLoadWeights = 4;
    constexpr int kFirstShare = T::kFragments + 2;  // The first depth is busy with rescaling.
    constexpr int kShareGap = 4;
    constexpr int kLoadTokens = kFirstShare + kShares * kShareGap;
    constexpr int kChangeScale = kDepths * T::kFragments - 8;
    const int since = moment - kFirstShare;
    if (moment == kLoadWeights) {
      __syncwarp();
      if (block > 0) weights_.template load<true>(weight_stage(block - 1), block - 1);
    } else if (moment == kLoadTokens) {
      __syncwarp();  // No lane still reads the stage.
      if (block > 1) tokens_.template load<true>(token_stage(), block - 2);
    } else if (moment == kChangeScale) {
      change_scale(block - 1, other);
    } else if (since >= 0 && since % kShareGap == 0 && since / kShareGap < kShares) {
      __syncwarp();
      widen_share(since / kShareGap, token_stage(), other);
    }
  }

  /// The `__syncwarp`s that give no reason keep ptxas from reading so far ahead that it spills.
  __device__ void take_round(int block, std::uint32_t panel, std::uint32_t other,
                             Sums<T, float>& sums) {
    constexpr int kMoments = kDepths * T::kFragments;
    const float weight_ratio = weight_ratio_;
    std::uint32_t codes[kHalves][4];
    Fp8Operand<4> weights[kHalves];
    weight_reader_.read(codes, weight_stage(block), 0);
    Tokens next = operand(panel, 0, 0, seat_);
#pragma unroll
    for (int moment = 0; moment < kMoments; ++moment) {
      const int depth = moment / T::kFragments;
      const int fragment = moment % T::kFragments;
      const Tokens tokens = next;
      if (moment + 1 < kMoments) {
        next = operand(panel, (moment + 1) % T::kFragments, (moment + 1) / T::kFragments, seat_);
      }
      if (moment % 4 == 3) __syncwarp();
      if (fragment == T::kFragments - 3 && depth + 1 < kDepths) {
        __syncwarp();
        weight_reader_.read(codes, weight_stage(block), depth + 1);
      }
      prepare(moment, block, other);
      if (depth == 0) rescale(sums[fragment], panel, fragment, weight_ratio);
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        if (fragment == 0) weights[half].set(codes[half]);
        mma(sums[fragment][half], weights[half], tokens);
      }
    }
    wait_for_loads();
    __syncthreads();  // One panel is full, and no warp still reads the other.
  }

  const Seat& seat_;
  const Divisor& steps_per_scale_;
  RowLoader<T::kTurns, T::kSliceWarps> tokens_;
  WeightLoader weights_;
  TokenReader token_reader_;
  WeightReader weight_reader_;
  const float* scales_;
  std::int64_t scale_stride_;
  float scale_ = 1;
  float next_scale_ = 1;
  float weight_ratio_ = 1;
  bool tame_ = true;
};

}  // namespace octavo::gpu::sm80

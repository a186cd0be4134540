// The largest FP8 tiles on sm80 and sm86, which do without partial sums.
//
// That frees the registers to widen and load between the multiplications, and to keep every
// fragment's chain independent. Where scales change along K, the sums are kept in units of the
// current block's, and between blocks they are multiplied by the old scales over the new.
//
// A *round* multiplies one block, widens the next one's tokens into the other buffer, and starts
// the loads that follow. Blocks are taken last first, so that only the first load can be short.
#pragma once

#include <cstdint>
#include <cuda/std/utility>

#include "cuda/sm80/load/fragments.cuh"
#include "cuda/sm80/load/rows.cuh"
#include "cuda/sm80/mainloop/operand_buffer.cuh"

namespace octavo::gpu::sm80 {

template <class T>
class InterleavedMainloop {
 public:
  __device__ InterleavedMainloop(const Params& params, const plan::Tile& tile,
                                 const ThreadCoords& thread)
      : thread_(thread),
        steps_per_scale_(params.inputs.scales.steps_per_scale),
        tokens_(token_loader<T>(params, tile, thread)),
        weights_(weight_loader(params.inputs, tile, thread)),
        token_reader_(thread.lane),
        weight_reader_(thread.lane) {
    if constexpr (!T::kScalesSums) return;
    const Scales& scales = params.inputs.scales;
    const int token = tile.first_token + min(thread_.own_token<T>(), tile.tokens - 1);
    const int channel = min(thread.first_channel(tile), scales.channels - 1);
    const ConstMatrix& matrix = owns_token() ? scales.tokens : scales.weights;
    const int row = owns_token() ? scales.tokens_per_block.quotient(token)
                                 : scales.channels_per_block.quotient(channel);
    scales_ = kept(element<float>(matrix, row, 0));
    scale_stride_ = matrix.col_stride;
  }

  /// False if this thread met a scale that is not tame. The tile's sums are then worthless.
  /// There must be two blocks at least.
  __device__ bool multiply(int blocks, Sums<T, float>& sums) {
    std::uint32_t buffer = thread_.shared;
    std::uint32_t other = thread_.shared + T::kBufferBytes;
    start(blocks - 1, buffer, other);
#pragma unroll 1
    for (int block = blocks - 1; block >= 0; --block) {
      take_round(block, buffer, other, sums);
      cuda::std::swap(buffer, other);
    }
#pragma unroll
    for (int fragment = 0; fragment < T::kFragments; ++fragment) {
      if constexpr (T::kScalesSums) rescale(sums[fragment], buffer, fragment, weight_ratio_);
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

  __device__ std::uint32_t token_stage() const { return thread_.shared + 2 * T::kBufferBytes; }
  __device__ std::uint32_t weight_stage(int block) const {
    return token_stage() + T::kTokenCodeBytes +
           (2 * thread_.warp + (block & 1)) * T::kWeightCodeBytes;
  }

  /// The first lanes each see to one of the tokens that the warp loads, and the rest to its
  /// weights.
  __device__ bool owns_token() const { return thread_.lane < kOwnTokens; }

  __device__ float scale_of(int block) const {
    return __ldg(scales_ + steps_per_scale_.quotient(max(block, 0)) * scale_stride_);
  }

  __device__ static float* ratios(std::uint32_t buffer) {
    return ptx::shared_pointer<float>(buffer + 2 * T::kTokenCodeBytes);
  }

  /// Moves on to `block`, whose buffer this is. The ratio after the last gives the true sums.
  __device__ void change_scale(int block, std::uint32_t buffer) {
    // The quick division could miss 1, the same way in every block.
    const float quotient = scale_ == next_scale_ ? 1 : __fdividef(scale_, next_scale_);
    const float ratio = block < 0 ? scale_ : quotient;
    tame_ &= is_tame(next_scale_);
    scale_ = next_scale_;
    next_scale_ = scale_of(block - 1);
    if (owns_token()) ratios(buffer)[thread_.own_token<T>()] = ratio;
    weight_ratio_ = __shfl_sync(kAllLanes, ratio, kOwnTokens);
  }

  __device__ void rescale(float (&sums)[kHalves][4], std::uint32_t buffer, int fragment,
                          float weight_ratio) const {
    const auto tokens = *reinterpret_cast<const Pack<float, 2>*>(
        ratios(buffer) + fragment * kMmaTokens + thread_.col());
#pragma unroll
    for (int i = 0; i < kHalves * 4; ++i) sums[i / 4][i % 4] *= tokens.values[i % 2] * weight_ratio;
  }

  /// A share is half of one of the warp's own fragments.
  __device__ void widen_share(int share, std::uint32_t stage, std::uint32_t buffer) const {
    const int fragment = thread_.own_fragment<T>(share / 2);
    const int step = share % 2 * 2;
    std::uint32_t codes[2][2];
    token_reader_.read(codes, stage, fragment, step);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      TokenOperand tokens;
      tokens.set(codes[i]);
      operand(buffer, fragment, step + i, thread_) = tokens;
    }
  }

  __device__ static void wait_for_loads() {
    ptx::commit_loads();
    ptx::wait_for_loads_but<0>(0);
  }

  /// The first tokens land in the idle buffer, so that the second need not wait for their stage.
  __device__ void start(int block, std::uint32_t buffer, std::uint32_t other) {
    tokens_.template load<false>(other, block);
    weights_.template load<false>(weight_stage(block), block);
    tokens_.template load<true>(token_stage(), block - 1);
    if constexpr (T::kScalesSums) {
      scale_ = next_scale_ = scale_of(block);
      change_scale(block, buffer);
    }
    wait_for_loads();
    __syncwarp();
#pragma unroll
    for (int share = 0; share < kShares; ++share) widen_share(share, other, buffer);
    __syncthreads();
  }

  /// What a round does for the next, at this *moment*: one fragment at one step.
  __device__ void prepare(int moment, int block, std::uint32_t other) {
    constexpr int kLoadWeights = 4;
    constexpr int kFirstShare = T::kFragments + 2;  // The first step is busy with rescaling.
    constexpr int kShareGap = 4;
    constexpr int kLoadTokens = kFirstShare + kShares * kShareGap;
    constexpr int kChangeScale = kMmaSteps * T::kFragments - 8;
    const int since = moment - kFirstShare;
    if (moment == kLoadWeights) {
      __syncwarp();
      if (block > 0) weights_.template load<true>(weight_stage(block - 1), block - 1);
    } else if (moment == kLoadTokens) {
      __syncwarp();  // No lane still reads the stage.
      if (block > 1) tokens_.template load<true>(token_stage(), block - 2);
    } else if (moment == kChangeScale) {
      if constexpr (T::kScalesSums) change_scale(block - 1, other);
    } else if (since >= 0 && since % kShareGap == 0 && since / kShareGap < kShares) {
      __syncwarp();
      widen_share(since / kShareGap, token_stage(), other);
    }
  }

  /// The `__syncwarp`s that give no reason keep ptxas from reading so far ahead that it spills.
  __device__ void take_round(int block, std::uint32_t buffer, std::uint32_t other,
                             Sums<T, float>& sums) {
    constexpr int kMoments = kMmaSteps * T::kFragments;
    const float weight_ratio = weight_ratio_;
    std::uint32_t codes[kHalves][4];
    Fp8Operand<4> weights[kHalves];
    weight_reader_.read(codes, weight_stage(block), 0);
    TokenOperand next = operand(buffer, 0, 0, thread_);
#pragma unroll
    for (int moment = 0; moment < kMoments; ++moment) {
      const int step = moment / T::kFragments;
      const int fragment = moment % T::kFragments;
      const TokenOperand tokens = next;
      if (moment + 1 < kMoments) {
        next = operand(buffer, (moment + 1) % T::kFragments, (moment + 1) / T::kFragments, thread_);
      }
      if (moment % 4 == 3) __syncwarp();
      if (fragment == T::kFragments - 3 && step + 1 < kMmaSteps) {
        __syncwarp();
        weight_reader_.read(codes, weight_stage(block), step + 1);
      }
      prepare(moment, block, other);
      if (T::kScalesSums && step == 0) rescale(sums[fragment], buffer, fragment, weight_ratio);
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        if (fragment == 0) weights[half].set(codes[half]);
        mma(sums[fragment][half], weights[half], tokens);
      }
    }
    wait_for_loads();
    __syncthreads();  // One buffer is full, and no warp still reads the other.
  }

  const ThreadCoords& thread_;
  const Divisor& steps_per_scale_;
  TokenLoader<T> tokens_;
  WeightLoader weights_;
  TokenReader token_reader_;
  WeightReader weight_reader_;
  const float* scales_ = nullptr;
  std::int64_t scale_stride_ = 0;
  float scale_ = 1;
  float next_scale_ = 1;
  float weight_ratio_ = 1;
  bool tame_ = true;
};

}  // namespace octavo::gpu::sm80

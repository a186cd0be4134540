// What the mainloops for bf16 and fp16 tokens share.
#pragma once

#include <cstdint>

#include "cuda/ptx/math.cuh"
#include "cuda/sm80/load/runs.cuh"

namespace octavo::gpu::sm80 {

/// One mma.sync, in the tokens' type.
template <class T>
__device__ __forceinline__ void add_product(float (&sums)[4], const std::uint32_t (&weights)[4],
                                            const std::uint32_t (&tokens)[2]) {
  if constexpr (T::kTokenType == DType::bf16) {
    ptx::mma_bf16(sums, weights, tokens);
  } else {
    ptx::mma_fp16(sums, weights, tokens);
  }
}

/// Multiplies a fragment's chunk of tokens by the weights of the two steps that it feeds.
template <class T>
__device__ __forceinline__ void add_chunk(float (&sums)[kHalves][4],
                                          const std::uint32_t (*weights)[kHalves][4],
                                          const TokenChunk tokens) {
#pragma unroll
  for (int i = 0; i < 2 * kHalves; ++i) {
    const int step = i / kHalves;
    const int half = i % kHalves;
    const std::uint32_t pairs[] = {tokens.values[2 * step], tokens.values[2 * step + 1]};
    add_product<T>(sums[half], weights[step][half], pairs);
  }
}

/// Multiplies the sums of the thread's channel `i`.
template <class T>
__device__ __forceinline__ void scale_channel(Sums<T, float>& sums, int i, float factor) {
#pragma unroll
  for (auto& fragment : sums) {
    fragment[i / 2][i % 2 * 2] *= factor;
    fragment[i / 2][i % 2 * 2 + 1] *= factor;
  }
}

}  // namespace octavo::gpu::sm80

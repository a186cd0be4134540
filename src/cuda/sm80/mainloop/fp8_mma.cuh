// 16 channels by 8 tokens by 32 values of FP8, on tensor cores with or without that format.
#pragma once

#include <cstdint>

#include "cuda/ptx/math.cuh"

namespace octavo::gpu::sm80 {

#if __CUDA_ARCH__ >= 890

inline constexpr bool kWidens = false;
inline constexpr int kSumsFactor = 1;

template <int kWords>
struct alignas(8) Fp8Operand {
  std::uint32_t words[kWords];

  __device__ void set(const std::uint32_t (&codes)[kWords]) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = codes[i];
  }
};

__device__ __forceinline__ void mma(float (&sums)[4], const Fp8Operand<4>& weights,
                                    const Fp8Operand<2>& tokens) {
  ptx::mma_fp8(sums, weights.words, tokens.words);
}

#else

inline constexpr bool kWidens = true;

/// Each operand is widened to `-1/256` of its value. The epilogue multiplies that back, as
/// the scales could overflow. So sums below 2^-110 lose precision, as subnormals do.
inline constexpr int kSumsFactor = 65536;

/// From a code in the low byte of each half to fp16. Shifted up by 7, a code's exponent and
/// mantissa are in place, subnormals too, and its sign is one place too low.
__device__ __forceinline__ std::uint32_t widen(std::uint32_t codes) {
  const std::uint32_t shifted = codes * 128;
  // One carry moves the sign up. The other starts at the mantissa, and only a NaN's reaches the
  // exponent's top bit. Comparing those two bits before and after reads both.
  const std::uint32_t carried = codes * 128 + 0x4080'4080;
  constexpr int kEqualWhereMasked = (~(0xF0 ^ 0xCC) & 0xAA) | (0xF0 & ~0xAA);
  return ptx::bitwise<kEqualWhereMasked>(shifted, carried, 0xC000'C000);
}

/// Two fp16 operands. Each takes a word's even codes and then its odd ones: the order along K does
/// not matter, as both sides have the same.
template <int kWords>
struct alignas(16) Fp8Operand {
  std::uint32_t words[2][kWords];

  __device__ void set(const std::uint32_t (&codes)[kWords]) {
    constexpr int kRows = kWords / 2;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      words[i / kRows][i % kRows] = widen(codes[i] & 0x00FF'00FF);
      words[i / kRows][i % kRows + kRows] = widen(__byte_perm(codes[i], 0, 0x4341));
    }
  }
};

__device__ __forceinline__ void mma(float (&sums)[4], const Fp8Operand<4>& weights,
                                    const Fp8Operand<2>& tokens) {
  ptx::mma_fp16(sums, weights.words[0], tokens.words[0]);
  ptx::mma_fp16(sums, weights.words[1], tokens.words[1]);
}

#endif

}  // namespace octavo::gpu::sm80

// The instructions that decoders are made of, with their equivalents for hosts.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "numeric/host_device.hpp"
#include "numeric/minifloat.hpp"
#include "octavo/matrix.hpp"

namespace octavo {

/// Two bf16 or fp16 values in a word. Subnormals are kept.
template <DType kType>
struct Pairs {
  static constexpr bool kIsBf16 = kType == DType::bf16;
  using Half = std::conditional_t<kIsBf16, Bf16, Fp16>;

  OCTAVO_HOST_DEVICE static std::uint32_t of(float low, float high) {
#ifdef __CUDA_ARCH__
    std::uint32_t pair;
    if constexpr (kIsBf16) {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
#else
    return Half::encode(low) | std::uint32_t{Half::encode(high)} << 16;
#endif
  }

  OCTAVO_HOST_DEVICE static std::uint32_t fma(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
#ifdef __CUDA_ARCH__
    std::uint32_t pair;
    if constexpr (kIsBf16) {
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    } else {
      asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    }
    return pair;
#else
    const auto at = [&](int shift) {
      return fmaf(Half::decode(a >> shift), Half::decode(b >> shift), Half::decode(c >> shift));
    };
    return of(at(0), at(16));
#endif
  }

  /// The low half for an index of 0, and the high for 1.
  OCTAVO_HOST_DEVICE static float value(std::uint32_t pair, int index) {
    const auto half = static_cast<std::uint16_t>(pair >> 16 * index);
#ifdef __CUDA_ARCH__
    if constexpr (!kIsBf16) {
      float wide;
      asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(half));
      return wide;
    }
#endif
    return Half::decode(half);
  }

  /// That half in both places. As an operand of the calls below, it costs no instruction.
  OCTAVO_HOST_DEVICE static std::uint32_t twice(std::uint32_t pair, int index) {
#ifdef __CUDA_ARCH__
    if (index == 0) {
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }" : "+r"(pair));
    } else {
      asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high}; }"
          : "+r"(pair));
    }
    return pair;
#else
    return (pair >> 16 * index & 0xFFFF) * 0x0001'0001;
#endif
  }

  OCTAVO_HOST_DEVICE static std::uint32_t add(std::uint32_t a, std::uint32_t b) {
    constexpr std::uint32_t kOnes = kIsBf16 ? 0x3F80'3F80 : 0x3C00'3C00;
    return fma(a, kOnes, b);
  }

  OCTAVO_HOST_DEVICE static std::uint32_t subtract(std::uint32_t a, std::uint32_t b) {
    constexpr std::uint32_t kMinusOnes = kIsBf16 ? 0xBF80'BF80 : 0xBC00'BC00;
    return fma(b, kMinusOnes, a);
  }

  OCTAVO_HOST_DEVICE static std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
    constexpr std::uint32_t kNegativeZeros = 0x8000'8000;
    return fma(a, b, kNegativeZeros);
  }
};

/// `(word & mask) | bits` in one instruction, where the compiler would take one for each constant.
OCTAVO_HOST_DEVICE std::uint32_t masked_or(std::uint32_t word, std::uint32_t mask,
                                           std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
#else
  return (word & mask) | bits;
#endif
}

/// The bits of `first` that are in the mask, and the others of `second`, in one instruction.
OCTAVO_HOST_DEVICE std::uint32_t selected(std::uint32_t mask, std::uint32_t first,
                                          std::uint32_t second) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0xE2;" : "+r"(first) : "r"(mask), "r"(second));
  return first;
#else
  return (first & mask) | (second & ~mask);
#endif
}

/// The distance between each byte of one word and that of the other.
OCTAVO_HOST_DEVICE std::uint32_t byte_distances(std::uint32_t first, std::uint32_t second) {
#ifdef __CUDA_ARCH__
  return __vabsdiffu4(first, second);
#else
  std::uint32_t result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const std::uint32_t one = first >> shift & 0xFF;
    const std::uint32_t other = second >> shift & 0xFF;
    result |= (one > other ? one - other : other - one) << shift;
  }
  return result;
#endif
}

/// The larger of each half of one word and that of the other, as unsigned integers.
OCTAVO_HOST_DEVICE std::uint32_t larger_halves(std::uint32_t first, std::uint32_t second) {
#ifdef __CUDA_ARCH__
  return __vmaxu2(first, second);
#else
  return std::max(first & 0xFFFF, second & 0xFFFF) | std::max(first >> 16, second >> 16) << 16;
#endif
}

/// PTX's `prmt`. Each digit of `selector` picks a byte of `high:low`, or with 8 added, its sign.
OCTAVO_HOST_DEVICE std::uint32_t permute(std::uint32_t low, std::uint32_t high, int selector) {
  std::uint32_t result = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#else
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const std::uint32_t byte = ((selector & 4) != 0 ? high : low) >> 8 * (selector & 3) & 0xFF;
    result |= ((selector & 8) != 0 ? (byte >> 7) * 0xFF : byte) << 8 * i;
  }
#endif
  return result;
}

}  // namespace octavo

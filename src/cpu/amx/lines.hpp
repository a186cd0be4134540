// Moving lines of bytes into squares, with AVX-512.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/amx/kernels.hpp"
#include "cpu/loops/vectors.hpp"

namespace octavo::cpu::amx {

using Floats = Vector<float, kLineBytes>;
using Words = Vector<std::uint32_t, kLineBytes>;
using Shorts = Vector<std::uint16_t, kLineBytes>;
using Bytes = Vector<std::uint8_t, kLineBytes>;
using Lines = std::array<Words, kSide>;

// GCC 12 warns of some unmasked intrinsics' own header.
inline constexpr __mmask16 kAllWords = 0xFFFF;
inline constexpr __mmask64 kAllBytes = ~std::uint64_t{0};

/// Selects a line's first `count` bytes, or all of them. `count` is positive.
[[gnu::always_inline]] inline __mmask64 first_bytes(int count) {
  return kAllBytes >> (kLineBytes - std::min(count, kLineBytes));
}

/// The other bytes are zero, and their memory is not touched.
[[gnu::always_inline]] inline Words load_bytes(const std::uint8_t* bytes, __mmask64 selected) {
  return Words(_mm512_maskz_loadu_epi8(selected, bytes));
}

/// Each perfect shuffle rotates the eight bits of a word's index by one.
[[gnu::always_inline]] inline Lines transposed(Lines lines) {
#pragma GCC unroll 4
  for (int shuffle = 0; shuffle < 4; ++shuffle) {
    const Lines before = lines;
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kSide / 2; ++i) {
      const Words a = before[i];
      const Words b = before[i + kSide / 2];
      lines[2 * i] =
          __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
      lines[2 * i + 1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29,
                                                 14, 30, 15, 31);
    }
  }
  return lines;
}

/// A band's 64 bytes from `byte`, of `bytes` in all. Line `i` has the `i`th word of each token.
[[gnu::always_inline]] inline Lines transposed_bytes(const Rows& tokens, int byte, int bytes) {
  if (byte >= bytes) return {};
  const __mmask64 selected = first_bytes(bytes - byte);
  Lines lines;
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) {
    lines[i] =
        i < tokens.count ? load_bytes(tokens.first + i * tokens.stride + byte, selected) : Words{};
  }
  return transposed(lines);
}

[[gnu::always_inline]] inline void transpose_in_place(void* words, std::ptrdiff_t stride) {
  auto* const first = static_cast<std::uint32_t*>(words);
  Lines lines;
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) lines[i] = load_as<Words>(first + i * stride);
  lines = transposed(lines);
#pragma GCC unroll 16
  for (int i = 0; i < kSide; ++i) store_at(first + i * stride, lines[i]);
}

}  // namespace octavo::cpu::amx

// The W4A8 matmul's inner loops. They multiply the 4-bit codes as they are stored, and apply each
// group's scale and zero to its sums:
//
//     sum of a * (code * scale + zero) = scale * (sum of a * code) + zero * (sum of a)
//
// A pack has a *line* of 64 bytes for each of its first eight channels `c`. The line's even words
// hold `c` in their low nibbles and `c + 16` in their high, and its odd words `c + 8` and `c + 24`.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels.hpp"
#include "cpu/loops/vectors.hpp"

namespace octavo::cpu {

template <class Isa>
class W4A8Loops {
 public:
  [[gnu::flatten]] static std::int32_t arrange(const std::int8_t* codes, TokenGroup& out) {
#pragma GCC unroll 64
    for (std::size_t word = 0; word < out.words.size(); ++word) {
      const std::size_t k = word / 16 * 32 + word % 16 / 4 * 4 + word % 4 / 2 * 16;
      out.words[word] = load_as<std::uint32_t>(codes + k);
    }
    std::int32_t sum = 0;
    for (int k = 0; k < qserve::kGroupCols; ++k) sum += codes[k];
    return sum;
  }

  [[gnu::flatten]] static void multiply(const W4A8Strip& strip) {
    in_batches<Isa::kW4A8Tokens>(strip.token_count,
                                 [&](int first, auto size) { multiply_batch<size>(strip, first); });
  }

 private:
  using Words = Isa::Words;
  static constexpr int kLines = qserve::kPackBytes / kLineBytes;
  static constexpr int kVectorBytes = sizeof(Words);

  /// For the low nibbles and the high.
  template <int kTokens>
  using LineSums = std::array<std::array<Words, 2>, kTokens>;

  /// In the order of the groups' columns. Unsigned, as invalid weights may overflow.
  using Columns = std::array<std::uint32_t, qserve::kPackSide>;

  /// One line over one group. No lane adds more than 16 products, so each fits in 16 bits.
  template <int kTokens>
  static LineSums<kTokens> dot(const std::uint8_t* line, const TokenGroup* tokens,
                               std::ptrdiff_t token_stride) {
    LineSums<kTokens> sums;
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) sums[t] = {Words{}, Words{}};
#pragma GCC unroll 1
    for (std::ptrdiff_t pack = 0; pack < qserve::kGroupCols / qserve::kPackSide; ++pack) {
#pragma GCC unroll 2
      for (int byte = 0; byte < kLineBytes; byte += kVectorBytes) {
        const auto codes = load_as<Words>(line + pack * qserve::kPackBytes + byte);
        const Words low = codes & 0x0F0F'0F0F;
        const Words high = codes >> 4 & 0x0F0F'0F0F;
#pragma GCC unroll 8
        for (int t = 0; t < kTokens; ++t) {
          const auto x =
              load_as<Words>(&tokens[t * token_stride].words[(pack * kLineBytes + byte) / 4]);
          sums[t][0] = Isa::add_byte_products(sums[t][0], low, x);
          sums[t][1] = Isa::add_byte_products(sums[t][1], high, x);
        }
      }
    }
    return sums;
  }

  static Columns scales_of(const W4A8Strip& strip, int group) {
    Columns words;
    words.fill(Isa::scale_word(1));
    if (strip.weights.scales == nullptr) return words;
    const std::int8_t* scales = strip.weights.scales + group * strip.weights.scale_stride;
    for (int i = 0; i < qserve::kPackSide; ++i) words[i] = Isa::scale_word(scales[i]);
    return words;
  }

  template <int kTokens>
  static void add_group(const W4A8Strip& strip, int group, const TokenGroup* tokens,
                        std::array<LineSums<kTokens>, kLines>& sums) {
    const std::uint8_t* packs = strip.weights.packs + group * kGroupBytes;
    const std::uint8_t* upcoming =
        packs + std::min(2 * kGroupBytes, strip.end_of_weights - packs - kGroupBytes);
    const Columns scales = scales_of(strip, group);
#pragma GCC unroll 1
    for (std::ptrdiff_t line = 0; line < kLines; ++line) {
#pragma GCC unroll 4
      for (int i = 0; i < kGroupBytes / kLines; i += kLineBytes) {
        __builtin_prefetch(upcoming + line * (kGroupBytes / kLines) + i);
      }
      const auto partial = dot<kTokens>(packs + line * kLineBytes, tokens + group, strip.groups);
#pragma GCC unroll 2
      for (int nibble = 0; nibble < 2; ++nibble) {
        // Two neighbouring columns scale the even words and the odd.
        const auto pair = load_as<std::uint64_t>(&scales[2 * (2 * line + nibble)]);
        const auto pairs = Words(broadcast<Vector<std::uint64_t, kVectorBytes>>(pair));
#pragma GCC unroll 8
        for (int t = 0; t < kTokens; ++t) {
          Words& sum = sums[line][t][nibble];
          sum = Isa::add_scaled(sum, partial[t][nibble], pairs);
        }
      }
    }
  }

  static Columns zero_terms(const W4A8Strip& strip, int token) {
    Columns terms{};
    if (strip.weights.zeros == nullptr) return terms;
    const std::int32_t* token_sums = strip.token_sums + std::ptrdiff_t{token} * strip.groups;
    for (int group = 0; group < strip.groups; ++group) {
      const std::int8_t* zeros = strip.weights.zeros + group * strip.weights.zero_stride;
      const auto sum = static_cast<std::int16_t>(token_sums[group]);
#pragma GCC unroll 1
      for (int i = 0; i < qserve::kPackSide; ++i) terms[i] += zeros[i] * sum;
    }
    return terms;
  }

  template <int kTokens>
  static void multiply_batch(const W4A8Strip& strip, int first_token) {
    const TokenGroup* tokens = strip.tokens + std::ptrdiff_t{first_token} * strip.groups;
    std::array<LineSums<kTokens>, kLines> sums{};
    for (int group = 0; group < strip.groups; ++group)
      add_group<kTokens>(strip, group, tokens, sums);
#pragma GCC unroll 1
    for (int t = 0; t < kTokens; ++t) {
      const Columns terms = zero_terms(strip, first_token + t);
      std::int32_t* results = strip.sums + (first_token + t) * strip.sums_stride;
      for (int column = 0; column < qserve::kPackSide; column += 2) {
        const int line = column / 4;
        const auto pair = fold<std::uint32_t, 8>(sums[line][t][column % 4 / 2]);
        for (int i = 0; i < 2; ++i) {
          results[line + (column + i) % 4 * 8] =
              static_cast<std::int32_t>(pair[i] + terms[column + i]);
        }
      }
    }
  }
};

}  // namespace octavo::cpu

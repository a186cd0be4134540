// The FP8 matmul's inner loops.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/kernels.hpp"
#include "cpu/loops/vectors.hpp"

namespace octavo::cpu {

/// Sign-extended codes as fp16, at 1/256 of their values. Shifted up by 7, only the exponent's top
/// bit is wrong. Adding 1 to the mantissa leaves that bit as it was, unless the code is a NaN.
template <class Shorts>
[[gnu::always_inline]] inline Shorts to_small_halves(Shorts codes) {
  const Shorts shifted = codes << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}

template <class Isa>
class Fp8Loops {
 public:
  [[gnu::flatten]] static void widen_weights(const std::uint8_t* codes, int count,
                                             const std::uint8_t* upcoming, WideSpan& out) {
    for (int i = 0; i < count; i += kSegmentAlignment) {
      __builtin_prefetch(upcoming + i, 0, 2);
      widen(codes + i, 1, out.words.data() + i / Isa::kValuesPerWord);
    }
  }

  /// Tokens make up for both sides' small values, which is exact.
  [[gnu::flatten]] static void widen_tokens(const std::uint8_t* codes, int count, WideSpan& out) {
    for (int i = 0; i < count; i += kSegmentAlignment) {
      widen(codes + i, 256 * 256, out.words.data() + i / Isa::kValuesPerWord);
    }
  }

  [[gnu::flatten]] static void multiply(const Fp8Strip& strip) {
    in_batches<Isa::kFp8Tokens>(strip.token_count,
                                [&](int first, auto size) { multiply_batch<size>(strip, first); });
  }

 private:
  using Floats = Isa::Floats;
  using Quad = Vector<float, 4 * kStripChannels>;
  static constexpr int kLanes = sizeof(Floats) / 4;

  template <int kTokens>
  using Sums = std::array<std::array<Floats, kStripChannels>, kTokens>;

  static void widen(const std::uint8_t* codes, float factor, float* words) {
#pragma GCC unroll 4
    for (int i = 0; i < kSegmentAlignment; i += 2 * kLanes) {
      const auto [low, high] = Isa::decode(codes + i);
      Isa::store_words(words + i / Isa::kValuesPerWord, low * factor, high * factor);
    }
  }

  template <int kTokens>
  static Sums<kTokens> dot(const WideSpan* channels, const WideSpan* tokens, int first, int end) {
    Sums<kTokens> sums;
#pragma GCC unroll 32
    for (int i = 0; i < kTokens * kStripChannels; ++i)
      sums[i / kStripChannels][i % kStripChannels] = Floats{};
    std::ptrdiff_t word = first;
    do {
      std::array<Floats, kTokens> x;
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) x[t] = load_as<Floats>(&tokens[t].words[word]);
#pragma GCC unroll 4
      for (int c = 0; c < kStripChannels; ++c) {
        const auto weights = load_as<Floats>(&channels[c].words[word]);
#pragma GCC unroll 8
        for (int t = 0; t < kTokens; ++t) sums[t][c] = Isa::add_products(sums[t][c], x[t], weights);
      }
      word += kLanes;
    } while (word < end);
    return sums;
  }

  /// Each channel's lanes are added in the same order.
  static Quad totals(const std::array<Floats, kStripChannels>& sums) {
    const auto add_neighbours = [](Quad a, Quad b) {
      return __builtin_shufflevector(a, b, 0, 2, 4, 6) + __builtin_shufflevector(a, b, 1, 3, 5, 7);
    };
    const auto quad = [&](int channel) { return fold<float, sizeof(Quad)>(sums[channel]); };
    return add_neighbours(add_neighbours(quad(0), quad(1)), add_neighbours(quad(2), quad(3)));
  }

  template <int kTokens>
  static void multiply_batch(const Fp8Strip& strip, int first_token) {
    const WideSpan* tokens = strip.tokens + first_token;
    std::array<std::array<std::array<float, kSpanSegments>, kStripChannels>, kTokens> scales;
    using Scales = Vector<float, 4 * kSpanSegments>;
#pragma GCC unroll 32
    for (int i = 0; i < kTokens * kStripChannels; ++i) {
      const int t = i / kStripChannels;
      const int c = i % kStripChannels;
      store_at(&scales[t][c],
               load_as<Scales>(&tokens[t].scales) * load_as<Scales>(&strip.channels[c].scales));
    }
    Sums<kTokens> sums;
#pragma GCC unroll 32
    for (int i = 0; i < kTokens * kStripChannels; ++i)
      sums[i / kStripChannels][i % kStripChannels] = Floats{};
    const int words = strip.segment_cols / Isa::kValuesPerWord;
    for (int segment = 0; segment < strip.segments; ++segment) {
      const auto partial =
          dot<kTokens>(strip.channels, tokens, segment * words, (segment + 1) * words);
#pragma GCC unroll 32
      for (int i = 0; i < kTokens * kStripChannels; ++i) {
        const int t = i / kStripChannels;
        const int c = i % kStripChannels;
        sums[t][c] = Isa::add_scaled(sums[t][c], partial[t][c], scales[t][c][segment]);
      }
    }
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
      float* results = strip.sums + (first_token + t) * strip.sums_stride;
      store_at(results, load_as<Quad>(results) + totals(sums[t]));
    }
  }
};

}  // namespace octavo::cpu

// W4A8 as int8. A stage is a few groups. loops/w4a8.hpp describes a pack's lines.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/amx/pipeline.hpp"
#include "format/qserve.hpp"
#include "numeric/integer.hpp"

namespace octavo::cpu::amx {

static_assert(qserve::kGroupCols == kSegmentCols && qserve::kPackSide == kStripChannels);

inline constexpr int kPackLines = qserve::kPackBytes / kLineBytes;

[[gnu::always_inline]] inline void arrange_as_int8(const Codes& tokens, int cols, Square* out) {
  for (int col = 0; col < kSegmentCols; col += kLineBytes, ++out) {
    store_at(out, col < cols ? transposed_codes(tokens, col, cols) : Lines{});
  }
}

/// The low bytes of each scale's products with the 16 codes.
consteval std::array<std::array<std::uint8_t, 16>, 256> multiples() {
  std::array<std::array<std::uint8_t, 16>, 256> bytes{};
  for (int scale = 0; scale < 256; ++scale) {
    for (int code = 0; code < 16; ++code) bytes[scale][code] = code * scale & 0xFF;
  }
  return bytes;
}

/// One channel's weight for each code, in each quarter of a line. A valid weight is its low byte.
[[gnu::always_inline]] inline Bytes table_of(const PackedStrip& weights, std::ptrdiff_t group,
                                             std::ptrdiff_t column) {
  alignas(kLineBytes) static constexpr auto kMultiples = multiples();
  const bool per_channel = weights.scales == nullptr;
  const auto scale = static_cast<std::uint8_t>(
      per_channel ? 1 : weights.scales[group * weights.scale_stride + column]);
  const auto zero = static_cast<std::uint8_t>(
      per_channel ? 0 : weights.zeros[group * weights.zero_stride + column]);
  return Bytes(_mm512_maskz_broadcast_i32x4(kAllWords, load_as<__m128i>(&kMultiples[scale]))) +
         zero;
}

/// By each byte's low nibble. The next two bits choose among equal quarters, so they need no mask.
[[gnu::always_inline]] inline Words look_up(Bytes table, Words codes) {
  return Words(_mm512_maskz_permutexvar_epi8(kAllBytes, __m512i(codes), __m512i(table)));
}

/// The even words and the odd of one line in two neighbouring packs, each in the order of K.
[[gnu::always_inline]] inline std::array<Words, 2> two_channels(const std::uint8_t* line) {
  const auto a = load_as<Words>(line);
  const auto b = load_as<Words>(line + qserve::kPackBytes);
  return {__builtin_shufflevector(a, b, 0, 4, 8, 12, 2, 6, 10, 14, 16, 20, 24, 28, 18, 22, 26, 30),
          __builtin_shufflevector(a, b, 1, 5, 9, 13, 3, 7, 11, 15, 17, 21, 25, 29, 19, 23, 27, 31)};
}

/// Each step takes two packs, and each of their lines has four channels.
[[gnu::always_inline]] inline void decode_group(PackedStrip weights, std::ptrdiff_t group,
                                                StepWeights* out) {
  const std::uint8_t* const packs = weights.packs + group * kGroupBytes;
#pragma GCC unroll 2
  for (std::ptrdiff_t line = 0; line < kPackLines; ++line) {
    std::array<Bytes, 4> tables;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) tables[i] = table_of(weights, group, 4 * line + i);
#pragma GCC unroll 2
    for (std::ptrdiff_t step = 0; step < kInt8Squares; ++step) {
      const auto [even, odd] =
          two_channels(packs + step * 2 * qserve::kPackBytes + line * kLineBytes);
      const std::array codes = {even, odd, even >> 4, odd >> 4};
#pragma GCC unroll 4
      for (std::ptrdiff_t i = 0; i < 4; ++i) {
        out[step][line + i * kPackLines] = look_up(tables[i], codes[i]);
      }
    }
  }
}

/// The sums are exact, so each pass takes them up where the last stage left them.
template <int kBands>
class W4A8Format {
  static constexpr int kGroups = 8;  // 32 KB once decoded.

 public:
  static constexpr int kSegmentSquares = kInt8Squares;
  static constexpr int kSteps = kGroups * kInt8Squares;
  static constexpr int kShares = kGroups * kPackLines;
  static constexpr int kStagesAhead = 2;

  /// A share is an eighth of a group.
  struct Prefetcher {
    [[gnu::always_inline]] void prefetch(unsigned share) const {
      constexpr std::ptrdiff_t kShareBytes = kGroupBytes / kPackLines;
      const std::ptrdiff_t group = share / kPackLines;
      if (group >= groups) return;
#pragma GCC unroll 4
      for (int byte = 0; byte < kShareBytes; byte += kLineBytes) {
        __builtin_prefetch(weights.packs + share * kShareBytes + byte, 0, 2);
      }
      if (share % kPackLines == 0 && weights.scales != nullptr) {
        __builtin_prefetch(weights.scales + group * weights.scale_stride, 0, 2);
        __builtin_prefetch(weights.zeros + group * weights.zero_stride, 0, 2);
      }
    }

    PackedStrip weights;
    int groups;
  };

  W4A8Format(const Panel& panel, const W4A8Strip& strip)
      : first_group_(panel.segments[0].block),
        groups_(static_cast<int>(panel.segments.size())),
        strip_(strip) {}

  template <int kSums, int kWeights, int kTokens>
  static void add_products() {
    add_int8_products<kSums, kWeights, kTokens>();
  }

  const W4A8Strip& strip() const { return strip_; }
  int stages() const { return ceil_div(groups_, kGroups); }

  /// Returns how many steps it filled.
  int decode(int stage, StepWeights* out) const {
    const PackedStrip weights = from(strip_.weights, stage);
    const int groups = groups_of(stage);
    for (std::ptrdiff_t group = 0; group < groups; ++group) {
      decode_group(weights, group, out + group * kInt8Squares);
    }
    return groups * kInt8Squares;
  }

  Prefetcher prefetcher(const PackedStrip& weights, int stage) const {
    return {from(weights, stage), groups_of(stage)};
  }

  void start_pass(int first_band) const {
    for_each_sum<kBands>([&]<int kSums>(int half, int band) {
      load<kSums>(sums_of(half, first_band + band), 4 * strip_.sums_stride);
    });
  }

  static void after_step(int /*step*/) {}

  void end_pass(int /*stage*/, int first_band) const {
    for_each_sum<kBands>([&]<int kSums>(int half, int band) {
      store<kSums>(sums_of(half, first_band + band), 4 * strip_.sums_stride);
    });
  }

  static void finish() {}

 private:
  int groups_of(int stage) const { return std::min(kGroups, groups_ - stage * kGroups); }

  PackedStrip from(PackedStrip weights, int stage) const {
    const int group = first_group_ + stage * kGroups;
    weights.packs += group * kGroupBytes;
    if (weights.scales != nullptr) {
      weights.scales += group * weights.scale_stride;
      weights.zeros += group * weights.zero_stride;
    }
    return weights;
  }

  std::int32_t* sums_of(int half, int band) const {
    return strip_.sums + (band * strip_.sums_stride + half) * kSide;
  }

  int first_group_;
  int groups_;
  const W4A8Strip& strip_;
};

}  // namespace octavo::cpu::amx

// Packed 4-bit weights as int8. loops/w4a8.hpp describes a pack's lines.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/amx/int8.hpp"
#include "format/qserve.hpp"

namespace octavo::cpu::amx {

static_assert(qserve::kGroupCols == kSegmentCols && qserve::kPackSide == kStripChannels);

inline constexpr int kPackLines = qserve::kPackBytes / kLineBytes;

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

/// Each segment is a group.
struct PackReader {
  using Stored = PackedStrip;

  [[gnu::always_inline]] static void decode(const PackedStrip& weights, const Segment& segment,
                                            StepWeights* out) {
    decode_group(weights, segment.block, out);
  }

  [[gnu::always_inline]] static void prefetch(const PackedStrip& weights, const Segment& segment,
                                              int share) {
    constexpr std::ptrdiff_t kShareBytes = kGroupBytes / kSegmentShares;
    const std::ptrdiff_t group = segment.block;
#pragma GCC unroll 4
    for (int byte = 0; byte < kShareBytes; byte += kLineBytes) {
      __builtin_prefetch(weights.packs + group * kGroupBytes + share * kShareBytes + byte, 0, 2);
    }
    if (share == 0 && weights.scales != nullptr) {
      __builtin_prefetch(weights.scales + group * weights.scale_stride, 0, 2);
      __builtin_prefetch(weights.zeros + group * weights.zero_stride, 0, 2);
    }
  }
};

}  // namespace octavo::cpu::amx

// Every code of every decoder, against the format's definition.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "format/table.hpp"
#include "numeric/minifloat.hpp"

namespace octavo::format {
namespace {

static_assert(kCount == 5, "A new format needs a test of its codes in this file.");

/// A sign, four bits of exponent with a bias of 7, and three of mantissa. All ones is NaN.
float e4m3_value(int code) {
  const int exponent = code >> 3 & 0xF;
  const auto mantissa = static_cast<float>(code & 7);
  if ((code & 0x7F) == 0x7F) return std::nanf("");
  const float size =
      exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
  return code < 128 ? size : -size;
}

float int8_value(int code) { return static_cast<float>(code < 128 ? code : code - 256); }

/// The sign of a zero counts, but not the bits of a NaN.
bool is_same(float got, float want) {
  return std::isnan(want) ? std::isnan(got) : to_bits(got) == to_bits(want);
}

template <Format kFormat>
void check_byte_codes(float (*definition)(int)) {
  for (int pair = 0; pair < 1 << 16; ++pair) {
    const CodePair codes = pair + 0x9E37'0000U * pair;  // With noise in the high half.
    const auto [first, second] = Codes<kFormat>::decode(codes);
    ASSERT_PRED2(is_same, first, definition(pair % 256)) << "codes " << pair;
    ASSERT_PRED2(is_same, second, definition(pair / 256)) << "codes " << pair;
    const std::uint32_t bf16 = Codes<kFormat>::template widen<DType::bf16>(codes);
    const std::uint32_t fp16 = Codes<kFormat>::template widen<DType::fp16>(codes);
    ASSERT_TRUE(is_same(Bf16::decode(bf16), first) && is_same(Bf16::decode(bf16 >> 16), second) &&
                is_same(Fp16::decode(fp16), first) && is_same(Fp16::decode(fp16 >> 16), second))
        << "codes " << pair;
  }

  // These scales end in two zero bits, so that a product is rounded just once.
  for (const float scale : {0x1.234568p-9F, -0x1.FFFFF8p20F, 0x1p-100F}) {
    for (int code = 0; code < 256; ++code) {
      const auto [first, second] = Codes<kFormat>::decode(code << 8 | 1, scale);
      ASSERT_EQ(first, definition(1) * scale);
      // Adding zero drops the sign of a zero, which no sum would keep.
      ASSERT_PRED2(is_same, second + 0.0F, definition(code) * scale + 0.0F) << code;
    }
  }

  std::array<std::uint8_t, 256> codes{};
  std::iota(codes.begin(), codes.end(), 0);
  Weights by_columns;
  by_columns.format = kFormat;
  by_columns.codes = {codes.data(), description_of(kFormat).stored, 8, 32, 1, 8};
  for (int code = 0; code < 256; ++code) {
    ASSERT_PRED2(is_same, value_of(by_columns, code % 8, code / 8), definition(code)) << code;
  }
}

TEST(Fp8Codes, DecodeToTheirValuesWhateverTheirNeighbours) {
  check_byte_codes<Format::fp8>(e4m3_value);
}

TEST(Int8Codes, DecodeToTheirValuesWhateverTheirNeighbours) {
  check_byte_codes<Format::int8>(int8_value);
}

TEST(QServeCodes, DecodeToEveryValidWeightWhateverTheirNeighbours) {
  for (int scale = -128; scale < 128; ++scale) {
    for (int zero = -128; zero < 128; ++zero) {
      const qserve::Decoder decode(static_cast<std::uint8_t>(scale) << 8,
                                   static_cast<std::uint8_t>(zero) << 8, 1);
      for (int i = 0; i < 256; ++i) {
        const int low = i % 16 * scale + zero;
        const int high = i / 16 * scale + zero;
        if (low != static_cast<std::int8_t>(low) || high != static_cast<std::int8_t>(high))
          continue;
        const std::uint32_t want = (low & 0xFF) * 0x0001'0001U + (high & 0xFF) * 0x0100'0100U;
        ASSERT_EQ(decode(0xF0F0'F0F0 + i % 16 * 0x0001'0001U + i / 16 * 0x0100'0100U), want);
      }
    }
  }
}

TEST(QServeCodes, AreReadFromEveryPlaceInTheirPacks) {
  constexpr int kN = 64;
  constexpr int kK = 256;
  const auto scale_of = [](int n, int k) { return 1 + (n + k / 128) % 7; };
  const auto zero_of = [](int n, int k) { return -n - k / 128; };
  std::vector<std::uint8_t> packs(kN * kK / 2);
  std::vector<std::int8_t> scales(kN * kK / 128);
  std::vector<std::int8_t> zeros(scales.size());
  Weights per_channel;
  per_channel.format = Format::qserve;
  per_channel.codes = {packs.data(), DType::int8, kN, kK / 2};
  Weights per_group = per_channel;
  per_group.group_scales = {scales.data(), DType::int8, kK / 128, kN};
  per_group.group_zeros = {zeros.data(), DType::int8, kK / 128, kN};

  // Only one byte at a time is set, so a read from any other place shows.
  for (int n = 0; n < kN; ++n) {
    for (int k = 0; k < kK; ++k) {
      const int byte = (n / 32 * (kK / 32) + k / 32) * 512 + (n % 8 * 4 + k % 16 / 4) * 16 +
                       k % 32 / 16 * 8 + n % 16 / 8 * 4 + k % 4;
      const int group = k / 128 * kN + n / 32 * 32 + n % 8 * 4 + n % 32 / 8;
      scales.at(group) = static_cast<std::int8_t>(scale_of(n, k));
      zeros.at(group) = static_cast<std::int8_t>(zero_of(n, k));
      for (int code = 15; code >= 0; --code) {
        packs.at(byte) = static_cast<std::uint8_t>(n % 32 < 16 ? 0x50 + code : 16 * code + 5);
        ASSERT_EQ(value_of(per_channel, n, k), code) << n << ", " << k;
        ASSERT_EQ(value_of(per_group, n, k), code * scale_of(n, k) + zero_of(n, k));
      }
      packs.at(byte) = 0;
    }
  }
}

}  // namespace
}  // namespace octavo::format

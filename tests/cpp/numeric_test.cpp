#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <limits>
#include <random>

#include "numeric/integer.hpp"
#include "numeric/minifloat.hpp"
#include "numeric/scale.hpp"

namespace octavo {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// Checks each finite code against the format's definition, and the rounding around it.
template <class Format>
void check_format(int mantissa_bits, int bias, int largest_code) {
  using Code = Format::Code;
  const int sign = 1 << (8 * sizeof(Code) - 1);
  const auto value_of = [&](int code) {
    const int exponent = code >> mantissa_bits;
    const int mantissa = code % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  };
  for (int code = 0; code <= largest_code; ++code) {
    const auto value = static_cast<float>(value_of(code));
    ASSERT_EQ(to_bits(Format::decode(static_cast<Code>(code))), to_bits(value));
    ASSERT_EQ(to_bits(Format::decode(static_cast<Code>(code | sign))), to_bits(-value));
    ASSERT_EQ(Format::encode(value), code);
    ASSERT_EQ(Format::encode(-value), code | sign);
    if (code == largest_code) break;
    const auto tie = static_cast<float>((value_of(code) + value_of(code + 1)) / 2);
    ASSERT_EQ(Format::encode(tie), code + code % 2);
    ASSERT_EQ(Format::encode(std::nextafter(tie, 0.0F)), code);
    ASSERT_EQ(Format::encode(std::nextafter(tie, kInfinity)), code + 1);
  }
  EXPECT_TRUE(std::isnan(Format::decode(Format::encode(std::nanf("")))));
}

TEST(Minifloat, Fp8RoundsToNearestEven) { check_format<Fp8>(3, 7, 0x7E); }
TEST(Minifloat, Fp16RoundsToNearestEven) { check_format<Fp16>(10, 15, 0x7BFF); }
TEST(Minifloat, Bf16RoundsToNearestEven) { check_format<Bf16>(7, 127, 0x7F7F); }

TEST(Minifloat, OnlyFp8Saturates) {
  EXPECT_EQ(Fp8::decode(Fp8::encode(480)), 448);
  EXPECT_EQ(Fp8::decode(Fp8::encode(-kInfinity)), -448);
  EXPECT_EQ(Fp16::decode(Fp16::encode(65519)), 65504);
  EXPECT_EQ(Fp16::decode(Fp16::encode(65520)), kInfinity);
  EXPECT_EQ(Bf16::decode(Bf16::encode(std::numeric_limits<float>::lowest())), -kInfinity);
}

TEST(Scale, Ue8m0RoundsUpAndKeepsPowersOfTwo) {
  const QuantizeOptions options{.scale_format = ScaleFormat::ue8m0};
  EXPECT_EQ(block_scale(448, options), 1);
  EXPECT_EQ(block_scale(449, options), 2);
  EXPECT_EQ(block_scale(kInfinity, options), kInfinity);
  EXPECT_TRUE(std::isnan(block_scale(std::nanf(""), options)));
}

// Division commutes with powers of two, so one binade of amax stands for all. The values take
// every fp16 mantissa, which includes every bf16 one, down to where all codes are zero.
TEST(ScaleReciprocal, GivesDivisionsCodesForAllSixteenBitMantissas) {
  for (int amax = 1024; amax < 2048; ++amax) {
    const float scale = block_scale(static_cast<float>(amax), {});
    const ScaleReciprocal reciprocal(scale);
    for (int exponent = -20; exponent <= 0; ++exponent) {
      for (int mantissa = 1024; mantissa < 2048; ++mantissa) {
        const float value = std::ldexp(static_cast<float>(mantissa), exponent);
        if (Fp8::encode(reciprocal.divide(value)) != Fp8::encode(value / scale)) {
          FAIL() << value << " / " << scale;
        }
      }
    }
  }
}

// Only a quotient next to a tie between two codes can go wrong, so the values aim there.
TEST(ScaleReciprocal, GivesDivisionsCodesForFp32AroundTies) {
  std::mt19937 random(1);
  std::uniform_int_distribution<std::uint32_t> scales(to_bits(0x1p-60F), to_bits(0x1p119F));
  for (int trial = 0; trial < 20'000; ++trial) {
    const float scale = from_bits(scales(random));
    ASSERT_TRUE(ScaleReciprocal::handles(scale));
    const ScaleReciprocal reciprocal(scale);
    ASSERT_EQ(to_bits(reciprocal.divide(-0.0F)), to_bits(-0.0F));
    for (Fp8::Code code = 0; code < 0x7E; ++code) {
      const std::uint32_t tie = to_bits((Fp8::decode(code) + Fp8::decode(code + 1)) / 2 * scale);
      for (std::uint32_t bits = tie - 2; bits <= tie + 2; ++bits) {
        const float value = from_bits(bits);
        if (Fp8::encode(reciprocal.divide(value)) != Fp8::encode(value / scale)) {
          FAIL() << std::hexfloat << value << " / " << scale;
        }
      }
    }
  }
}

TEST(Divisor, MatchesIntegerDivision) {
  constexpr int kMax = std::numeric_limits<int>::max();
  std::mt19937 random(2);
  const auto any_size = [&] { return static_cast<int>(random() >> (1 + random() % 31)); };
  for (int trial = 0; trial < 100'000; ++trial) {
    const int value = trial == 0 ? kMax : std::max(1, any_size());
    const Divisor divisor(value);
    for (const int dividend : {0, value - 1, value, any_size(), kMax / value * value - 1, kMax}) {
      ASSERT_EQ(divisor.quotient(dividend), dividend / value) << dividend << " / " << value;
      ASSERT_EQ(divisor.remainder(dividend), dividend % value);
    }
  }
}

}  // namespace
}  // namespace octavo

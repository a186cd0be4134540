// The sm80 back end's decoders to 16-bit operands, run on the host.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <random>

#include "cuda/sm80/decode/fp8.hpp"
#include "cuda/sm80/decode/int8.hpp"
#include "cuda/sm80/decode/scale_unit.hpp"

namespace octavo::gpu::sm80 {
namespace {

constexpr float kWindow = ScaleUnit::kWindow;

template <Format kFormat, DType kType>
struct Decoding {
  static float value(std::uint8_t code) { return format::Codes<kFormat>::decode(code).first; }

  /// The value at `place` in a run whose other codes are `others`.
  static float decode(std::uint8_t code, int place, std::uint8_t others, float factor) {
    std::array<std::uint8_t, kRunValues> codes{};
    codes.fill(others);
    codes.at(place) = code;
    sm80::Run run{};
    std::memcpy(&run, codes.data(), sizeof run);
    const std::uint32_t pair = RunDecoder<kFormat, kType>(run, factor).pair(place / 2);
    return Pairs<kType>::Half::decode(pair >> place % 2 * 16);
  }
};

template <class>
class Sm80Decoder : public testing::Test {};

using Decodings =
    testing::Types<Decoding<Format::fp8, DType::bf16>, Decoding<Format::fp8, DType::fp16>,
                   Decoding<Format::int8, DType::bf16>, Decoding<Format::int8, DType::fp16>>;
TYPED_TEST_SUITE(Sm80Decoder, Decodings);

TYPED_TEST(Sm80Decoder, IsExactForEveryCodeInEveryPlaceWithAPowerOfTwo) {
  for (int i = 0; i < 256 * kRunValues; ++i) {
    const auto code = static_cast<std::uint8_t>(i % 256);
    for (const float factor : {0.0F, 1 / kWindow, -1.0F, kWindow}) {
      for (const std::uint8_t others : {0x00, 0x7E, 0xFE}) {
        const float want = TypeParam::value(code) * factor;
        const float got = TypeParam::decode(code, i / 256, others, factor);
        ASSERT_TRUE(std::isnan(want) ? std::isnan(got) : got == want)
            << "code " << i % 256 << " times " << factor << " gave " << got;
      }
    }
  }
}

TYPED_TEST(Sm80Decoder, IsWithinOneRoundingToBf16ForAnyFactorInTheWindow) {
  std::mt19937 random(1);
  std::uniform_real_distribution<float> exponent(-std::log2(kWindow), std::log2(kWindow));
  for (int i = 0; i < 256 * 400; ++i) {
    const auto code = static_cast<std::uint8_t>(i % 256);
    const float factor = std::exp2(exponent(random));
    const double want = double{TypeParam::value(code)} * factor;
    if (std::isnan(want)) continue;
    // The correction to a rounded factor is itself rounded twice.
    ASSERT_NEAR(TypeParam::decode(code, 0, 0, factor), want, std::abs(want) * (0x1p-8 + 0x1p-15))
        << "code " << i % 256 << " times " << factor;
  }
}

TYPED_TEST(Sm80Decoder, PassesOnANanFactor) {
  EXPECT_TRUE(std::isnan(TypeParam::decode(0, 0, 0, std::numeric_limits<float>::quiet_NaN())));
}

template <DType kType>
void check_widening(std::uint8_t code, int place, std::uint8_t others) {
  using Half = Pairs<kType>::Half;
  const std::uint32_t word = (others * 0x0101'0101U) ^ ((code ^ others) * (1U << 8 * place));
  Widener<Format::fp8, kType> widener;
  const auto [first, second] = widener.widen(word);
  widener.widen(0);  // A later word must not hide a NaN.
  const float want = Fp8::decode(code);
  ASSERT_EQ(widener.has_met_nan(), std::isnan(want)) << std::hex << word;
  if (std::isnan(want)) return;
  ASSERT_EQ(Half::decode((place < 2 ? first : second) >> place % 2 * 16), want) << std::hex << word;
}

TEST(Sm80Widener, IsExactForEveryCodeInEveryPlaceAndRemembersNans) {
  for (int i = 0; i < 256 * 4; ++i) {
    for (const std::uint8_t others : {0x00, 0x7E, 0xFE}) {
      check_widening<DType::bf16>(static_cast<std::uint8_t>(i), i / 256, others);
      check_widening<DType::fp16>(static_cast<std::uint8_t>(i), i / 256, others);
    }
  }
}

/// If it had to wait again, a kernel would hang.
TEST(ScaleUnit, LetsThroughTheScaleThatItMovesTo) {
  for (int first = -149; first < 128; ++first) {
    for (int second = -149; second < 128; ++second) {
      ScaleUnit unit;
      unit.move_to(std::ldexp(1.0F, first));
      const double before = unit.value();
      const float scale = std::ldexp(1.3F, second);
      const float growth = unit.move_to(scale);
      const float factor = unit.factor_for(scale);
      ASSERT_FALSE(unit.must_wait(scale)) << first << ' ' << second;
      ASSERT_LE(factor, kWindow) << first << ' ' << second;
      ASSERT_LE(growth, 0x1p64F);
      ASSERT_EQ(growth, static_cast<float>(before / unit.value()));
      if (second >= -126 && second >= first - 64) {
        ASSERT_TRUE(factor >= 1 && factor * unit.value() == scale) << first << ' ' << second;
      }
    }
  }
}

TEST(ScaleUnit, MakesOnlyScalesBelowTheWindowWait) {
  ScaleUnit unit;
  unit.move_to(3);
  EXPECT_FALSE(unit.must_wait(-2 / kWindow));
  EXPECT_TRUE(unit.must_wait(-1.9F / kWindow));
  for (const float scale :
       {0.0F, ScaleUnit::finite_or_nan(std::numeric_limits<float>::infinity())}) {
    EXPECT_EQ(unit.move_to(scale), 1);
    EXPECT_FALSE(unit.must_wait(scale));
  }
}

}  // namespace
}  // namespace octavo::gpu::sm80

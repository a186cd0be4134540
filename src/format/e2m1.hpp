// MXFP4 and NVFP4: E2M1 codes in records, times an E8M0 or an FP8 scale.
#pragma once

#include <cstdint>

#include "format/records.hpp"
#include "numeric/pairs.hpp"

namespace octavo::e2m1 {

/// A sign, two bits of exponent and one of mantissa: 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
OCTAVO_HOST_DEVICE constexpr float value_of(int code) {
  const int exponent = code >> 1 & 3;
  const int halves = exponent == 0 ? code & 1 : (2 + (code & 1)) << (exponent - 1);
  return static_cast<float>(halves) * (code < 8 ? 0.5F : -0.5F);
}

/// A code's bits, put at the bottom of a float's exponent, are its value times 2^-126 in bf16 and
/// 2^-14 in fp16. Times a scale from the top of that type, it is exact.
template <DType kType, DType kScaleType>
class Decoder {
  using P = Pairs<kType>;
  static constexpr int kGroups = kScaleType == DType::fp8 ? 2 : 1;  // In a step.
  static constexpr float kFp8Unit = P::kIsBf16 ? 0x1p8F : 0x1p7F;

 public:
  static constexpr float kUnit = kScaleType == DType::fp8 ? kFp8Unit : 1;

  using Scales = std::uint32_t;

  /// Each format has one size of group, so the places are constants.
  OCTAVO_HOST_DEVICE explicit Decoder(int pair) : scales_(pair * 8 * kGroups) {}

  OCTAVO_HOST_DEVICE Scales read(const std::uint8_t* groups, int step) const {
    if constexpr (kGroups == 2) {
      return reinterpret_cast<const std::uint32_t*>(groups + scales_)[step];
    } else {
      return reinterpret_cast<const std::uint16_t*>(groups + scales_)[step];
    }
  }

  OCTAVO_HOST_DEVICE static void decode(std::uint32_t first, std::uint32_t second, Scales scales,
                                        records::StepOperands& operands) {
    for (int mma = 0; mma < 2; ++mma) {
      const std::uint32_t pair = raised(permute(scales, 0, mma % kGroups == 0 ? 0x4140 : 0x4342));
      for (int i = 0; i < 4; ++i) {
        operands[mma][i] =
            P::multiply(widened(i % 2 == 0 ? first : second, i / 2, mma), P::twice(pair, i % 2));
      }
    }
  }

 private:
  /// One nibble of each half of the word. Signs and sizes move by different distances, so two
  /// nibbles make that move together, and a shift then brings the second to the first one's place.
  OCTAVO_HOST_DEVICE static std::uint32_t widened(std::uint32_t word, int byte, int nibble) {
    if constexpr (P::kIsBf16) {
      const std::uint32_t both = byte == 0 ? selected(0x8800'8800, word << 8, word << 2)
                                           : selected(0x8800'8800, word, word >> 6);
      return both << 4 * (1 - nibble) & 0x81C0'81C0;
    } else {
      const std::uint32_t both = nibble == 0 ? selected(0x8080'8080, word << 4, word << 1)
                                             : selected(0x8080'8080, word, word >> 3);
      return both << 8 * (1 - byte) & 0x8E00'8E00;
    }
  }

  /// From a byte in each half of a word.
  OCTAVO_HOST_DEVICE static std::uint32_t raised(std::uint32_t bytes) {
    if constexpr (kScaleType == DType::e8m0 && P::kIsBf16) {
      return bytes << 7;
    } else if constexpr (kScaleType == DType::e8m0) {
      using Wide = Pairs<DType::bf16>;
      return P::of(Wide::value(bytes << 7, 0) * 0x1p-112F, Wide::value(bytes << 7, 1) * 0x1p-112F);
    } else if constexpr (P::kIsBf16) {
      // From 2^-120 to 2^118 is too far for one factor. Subnormal scales come out right this way.
      return P::multiply(P::multiply(bytes << 4, 0x7F00'7F00), 0x7700'7700);
    } else {
      return P::multiply(bytes << 7, 0x7800'7800);  // From 2^-8 to 2^7.
    }
  }

  int scales_;
};

/// For MXFP4 with close scales. The record's largest scale applies to its sums. Each group's codes
/// are looked up in a table of eight FP8 values, which is lowered by as much as its scale is.
class Fp8Decoder {
 public:
  /// Exponents, with the pair's channels in the halves of each word.
  struct Groups {
    std::uint32_t largest;
    std::uint32_t each[4];  // NOLINT(modernize-avoid-c-arrays): for device code.
  };

  OCTAVO_HOST_DEVICE Fp8Decoder(const records::Layout& /*layout*/, int pair) : scales_(pair * 8) {}

  OCTAVO_HOST_DEVICE Groups read(const std::uint8_t* groups) const {
    const auto bytes = *reinterpret_cast<const std::uint64_t*>(groups + scales_);
    Groups read{};
    for (int i = 0; i < 4; ++i) {
      read.each[i] = permute(bytes >> i / 2 * 32, 0, i % 2 == 0 ? 0x4140 : 0x4342);
      read.largest = i == 0 ? read.each[i] : larger_halves(read.largest, read.each[i]);
    }
    return read;
  }

  OCTAVO_HOST_DEVICE static void decode(std::uint32_t first, std::uint32_t second,
                                        const Groups& groups, int step,
                                        records::ByteOperand& operand) {
    constexpr std::uint32_t kSigns = 0x8080'8080;
    for (int channel = 0; channel < 2; ++channel) {
      // At its highest the table holds each value times 64. Its first entry stays 0 however far the
      // others wrap, so a group of zeros may have any scale.
      const std::uint32_t drop = (groups.largest - groups.each[step]) >> 16 * channel & 0xFFFF;
      const std::uint32_t small = 0x6C68'6000 - drop * 0x0808'0800;
      const std::uint32_t large = 0x7C78'7470 - drop * 0x0808'0808;
      const std::uint32_t word = channel == 0 ? first : second;
      const int sizes = static_cast<int>(word & 0x7777'7777);
      const std::uint32_t early = permute(small, large, sizes);
      const std::uint32_t late = permute(small, large, sizes >> 16);
      operand[channel] = masked_or(word << 4, kSigns, permute(early, late, 0x6420));
      operand[2 + channel] = masked_or(word, kSigns, permute(early, late, 0x7531));
    }
  }

  OCTAVO_HOST_DEVICE static format::ValuePair scales(const Groups& groups) {
    const auto scale = [&](int channel) {
      return Pairs<DType::bf16>::value(groups.largest << 7, channel) * 0x1p-132F;
    };
    return {scale(0), scale(1)};
  }

 private:
  int scales_;
};

}  // namespace octavo::e2m1

namespace octavo::format {

struct E2m1Codes {
  static constexpr Description kDescription{.name = "e2m1",
                                            .stored = DType::int8,
                                            .code_bits = 4,
                                            .byte_tokens = DType::fp8,
                                            .pack_rows = records::kRows,
                                            .has_records = true,
                                            .slots_to_bytes = 11,
                                            .slots_to_halves = 18};

  OCTAVO_HOST_DEVICE static float value(const Weights& weights, std::int64_t n, std::int64_t k) {
    const records::Entry entry(weights, n, k);
    return e2m1::value_of(entry.code()) * entry.scale();
  }

  using Fp8Decoder = e2m1::Fp8Decoder;

  template <DType kType>
  OCTAVO_HOST_DEVICE static void with_decoder(const records::Layout& layout, int pair, auto visit) {
    if (layout.scale_type == DType::e8m0) {
      visit(e2m1::Decoder<kType, DType::e8m0>(pair));
    } else {
      visit(e2m1::Decoder<kType, DType::fp8>(pair));
    }
  }
};

}  // namespace octavo::format

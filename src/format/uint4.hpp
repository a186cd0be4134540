// INT4: codes from 0 to 15 in records, less a zero and times a float scale.
#pragma once

#include <cstdint>

#include "format/records.hpp"
#include "numeric/pairs.hpp"

namespace octavo::int4_groups {

/// Loops that know more of the scales take fewer instructions.
enum class Case : std::uint8_t {
  symmetric,   ///< Scales of the operands' type, and no zeros.
  asymmetric,  ///< The same with zeros.
  any_type,
  narrow_groups,  ///< Scales of any type, for every 16 values.
};

/// Reads a pair's scales of any type as floats, with no branch.
class ScaleReader {
 public:
  /// The largest of a channel's scales comes out with this exponent.
  OCTAVO_HOST_DEVICE ScaleReader(DType type, int exponent)
      : is_fp16_(type == DType::fp16),
        second_(type == DType::fp32 ? 4 : 0),
        selectors_{type == DType::fp32 ? 0x3210 : 0x1044, type == DType::fp32 ? 0x3210 : 0x3244},
        factor_(records::power_of_two(exponent - records::top_exponent(type))) {}

  OCTAVO_HOST_DEVICE format::ValuePair read(const std::uint8_t* first, int group) const {
    const auto scale = [&](int channel) {
      const int place = group * (4 + second_) + channel * second_;
      const auto word = *reinterpret_cast<const std::uint32_t*>(first + place);
      const float as_fp16 = Pairs<DType::fp16>::value(word, channel);
      const float as_wide = from_bits(permute(word, 0, selectors_[channel]));
      return factor_ * (is_fp16_ ? as_fp16 : as_wide);
    };
    return {scale(0), scale(1)};
  }

 private:
  bool is_fp16_;
  int second_;  ///< Bytes to the word that has the second channel's.
  // NOLINTNEXTLINE(modernize-avoid-c-arrays,modernize-use-default-member-init): for device code.
  int selectors_[2];
  float factor_;
};

/// A nibble in a float's mantissa is already a number, so one mask makes two of them. In bf16 they
/// are subnormal, in units of 2^-133. fp16 has too little range for that, so they are added to an
/// anchor, in units of 2^-4. A high nibble counts 16 times as much, which an FMA takes out again.
template <DType kType, Case kCase>
class Decoder {
  using P = Pairs<kType>;
  static constexpr int kGroups = kCase == Case::narrow_groups ? 2 : 1;  // In a step.

 public:
  static constexpr float kUnit = P::kIsBf16 ? 0x1p7F : 0x1p-10F;

  struct Scales {
    std::uint32_t scales[kGroups];  // NOLINT(modernize-avoid-c-arrays): for device code.
    std::uint32_t zeros[kGroups];   // NOLINT(modernize-avoid-c-arrays)
  };

  OCTAVO_HOST_DEVICE Decoder(const records::Layout& layout, int pair)
      : layout_(layout),
        any_scales_(layout.scale_type, records::top_exponent(kType)),
        scales_(layout.scale_at(pair, 0)),
        zeros_(layout.zeros_at(pair, 0)) {}

  OCTAVO_HOST_DEVICE Scales read(const std::uint8_t* groups, int step) const {
    const bool has_zeros =
        kCase == Case::asymmetric || (kCase != Case::symmetric && layout_.has_zeros);
    Scales read{};
    for (int i = 0; i < kGroups; ++i) {
      const int group = layout_.group_of(step * records::kStepCols + i * 16);
      read.scales[i] = scales_of(groups + scales_, group);
      read.zeros[i] = has_zeros ? groups[zeros_ + group] : 0x11 * records::kSymmetricZero;
    }
    return read;
  }

  OCTAVO_HOST_DEVICE static void decode(std::uint32_t first, std::uint32_t second,
                                        const Scales& scales, records::StepOperands& operands) {
    for (int mma = 0; mma < 2; ++mma) {
      for (int i = 0; i < 4; ++i) {
        operands[mma][i] = scaled((i % 2 == 0 ? first : second) >> i / 2 * 8, mma == 1, i % 2,
                                  scales.scales[mma % kGroups], scales.zeros[mma % kGroups]);
      }
    }
  }

 private:
  /// The pair's, raised to the top of the operands' type.
  OCTAVO_HOST_DEVICE std::uint32_t scales_of(const std::uint8_t* first, int group) const {
    if constexpr (kCase >= Case::any_type) {
      const auto [low, high] = any_scales_.read(first, group);
      return P::of(low, high);
    } else {
      return reinterpret_cast<const std::uint32_t*>(first)[group];
    }
  }

  /// Two low or two high nibbles of one channel. Only the last operation rounds. Once unrolled, the
  /// calls for a step share all that they work out from the scales and zeros.
  OCTAVO_HOST_DEVICE static std::uint32_t scaled(std::uint32_t word, bool is_high, int channel,
                                                 std::uint32_t scales, std::uint32_t zeros) {
    constexpr std::uint32_t kLow = 0x000F'000F;
    constexpr std::uint32_t kAnchor = P::kIsBf16 ? 0 : 0x5400'5400;  // 64
    constexpr std::uint32_t kSixteenth = P::kIsBf16 ? 0x3D80'3D80 : 0x2C00'2C00;
    const std::uint32_t codes = masked_or(word, is_high ? kLow << 4 : kLow, kAnchor);
    if constexpr (P::kIsBf16 && kCase == Case::symmetric) {
      // Eight times a scale is exact, so the subtraction can join the multiplication. With other
      // zeros it cannot: a weight of zero would come out as the product's rounding error.
      const std::uint32_t offsets = P::multiply(scales, 0x8008'8008);
      const std::uint32_t factors = is_high ? P::multiply(scales, kSixteenth) : scales;
      return P::fma(codes, P::twice(factors, channel), P::twice(offsets, channel));
    } else {
      std::uint32_t negated = masked_or(zeros * 0x1001, kLow, kAnchor | 0x8000'8000);
      // The FMA leaves a sixteenth of the anchor, so 60 of the 64 must not be taken away.
      if (!P::kIsBf16 && is_high) negated = P::add(negated, 0x5380'5380);
      const std::uint32_t offset = P::twice(negated, channel);
      return P::multiply(is_high ? P::fma(codes, kSixteenth, offset) : P::add(codes, offset),
                         P::twice(scales, channel));
    }
  }

  records::Layout layout_;
  ScaleReader any_scales_;
  int scales_;
  int zeros_;
};

/// For one group in a record. FP8's codes from 0 to 15 count evenly, in units of 2^-9, so a weight
/// is its distance from the zero and a sign.
class Fp8Decoder {
 public:
  struct Groups {
    format::ValuePair scales;
    std::uint32_t zeros;
  };

  OCTAVO_HOST_DEVICE Fp8Decoder(const records::Layout& layout, int pair)
      : has_zeros_(layout.has_zeros),
        any_scales_(layout.scale_type, 9),
        scales_(layout.scale_at(pair, 0)),
        zeros_(layout.zeros_at(pair, 0)) {}

  OCTAVO_HOST_DEVICE Groups read(const std::uint8_t* groups) const {
    return {any_scales_.read(groups + scales_, 0),
            has_zeros_ ? groups[zeros_] : 0x11U * records::kSymmetricZero};
  }

  OCTAVO_HOST_DEVICE static void decode(std::uint32_t first, std::uint32_t second,
                                        const Groups& groups, int /*step*/,
                                        records::ByteOperand& operand) {
    constexpr std::uint32_t kSigns = 0x8080'8080;
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t word = ~(i % 2 == 0 ? first : second);
      const std::uint32_t zeros = groups.zeros >> i % 2 * 4 & 0xF;
      // The codes are inverted so that they can be added, which a shift can join for free.
      const std::uint32_t start = permute(zeros + 0x80 - 15, 0, 0);
      // Where the code is at most the zero, this is already a negative weight's sign and size.
      // Elsewhere it has lost its top bit, and falls short of that by the weight.
      const std::uint32_t left = start + (i < 2 ? word & 0x0F0F'0F0F : (word & 0xF0F0'F0F0) >> 4);
      operand[i] = byte_distances(left, ~left & kSigns);
    }
  }

  OCTAVO_HOST_DEVICE static format::ValuePair scales(const Groups& groups) { return groups.scales; }

 private:
  bool has_zeros_;
  ScaleReader any_scales_;
  int scales_;
  int zeros_;
};

}  // namespace octavo::int4_groups

namespace octavo::format {

struct Uint4Codes {
  static constexpr Description kDescription{.name = "uint4",
                                            .stored = DType::int8,
                                            .code_bits = 4,
                                            .byte_tokens = DType::fp8,
                                            .pack_rows = records::kRows,
                                            .has_records = true,
                                            .slots_to_bytes = 9,
                                            .slots_to_halves = 15};

  OCTAVO_HOST_DEVICE static float value(const Weights& weights, std::int64_t n, std::int64_t k) {
    const records::Entry entry(weights, n, k);
    return static_cast<float>(entry.code() - entry.zero()) * entry.scale();
  }

  /// Pair `index` of some scales of any type, raised to the top of the operands' type. With this a
  /// kernel can convert a record's scales first, and so needs fewer decoders.
  template <DType kType>
  OCTAVO_HOST_DEVICE static std::uint32_t scales_as(const std::uint8_t* first, int index,
                                                    DType type) {
    const auto [low, high] =
        int4_groups::ScaleReader(type, records::top_exponent(kType)).read(first, index);
    return Pairs<kType>::of(low, high);
  }

  using Fp8Decoder = int4_groups::Fp8Decoder;

  template <DType kType>
  OCTAVO_HOST_DEVICE static void with_decoder(const records::Layout& layout, int pair, auto visit) {
    using enum int4_groups::Case;
    if (layout.group_cols() < records::kStepCols) {
      visit(int4_groups::Decoder<kType, narrow_groups>(layout, pair));
    } else if (layout.scale_type != kType) {
      visit(int4_groups::Decoder<kType, any_type>(layout, pair));
    } else if (layout.has_zeros) {
      visit(int4_groups::Decoder<kType, asymmetric>(layout, pair));
    } else {
      visit(int4_groups::Decoder<kType, symmetric>(layout, pair));
    }
  }
};

}  // namespace octavo::format

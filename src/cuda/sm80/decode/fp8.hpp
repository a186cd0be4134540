// From FP8 weights to bf16 or fp16.
#pragma once

#include <cstdint>

#include "cuda/sm80/decode/decoder.hpp"

namespace octavo::gpu::sm80 {

/// A code's exponent and mantissa move to the same fields of the wider type, subnormals too.
template <DType kType>
struct Fp8Fields {
  static constexpr int kShift = kType == DType::bf16 ? 4 : 7;
  /// Makes up for the difference between the two biases.
  static constexpr float kRebias = kType == DType::bf16 ? 0x1p120F : 0x1p8F;

  OCTAVO_HOST_DEVICE static std::uint32_t pair(std::uint32_t word, int i) {
    const std::uint32_t sign_extended = permute(word, 0, i == 0 ? 0x9180 : 0xB3A2);
    return sign_extended << kShift & (0x8000'8000 | 0x007F'007F << kShift);
  }
};

/// Adding 1 changes the sign bit of no code but a NaN. One NaN spoils all its channel's sums, so it
/// is enough to know that there was one, which is cheaper than to decode it.
class NanFinder {
 public:
  OCTAVO_HOST_DEVICE void search(std::uint32_t word) { changes_ |= word ^ (word + 0x0101'0101); }
  OCTAVO_HOST_DEVICE bool has_found() const { return (changes_ & 0x8080'8080) != 0; }

 private:
  std::uint32_t changes_ = 0;
};

template <DType kType>
class RunDecoder<Format::fp8, kType> {
 public:
  OCTAVO_HOST_DEVICE RunDecoder(const Run& run, float factor) : run_(run) {
    NanFinder nans;
    for (const std::uint32_t word : run.words) nans.search(word);
    factor = nans.has_found() ? from_bits(kFp32Magnitude) : factor * Fields::kRebias;
    high_ = Math::of(factor, factor);
    if constexpr (Math::kIsBf16) {
      const float rest = factor - from_bits(high_ << 16);
      low_ = Math::of(rest, rest);
    }
  }

  OCTAVO_HOST_DEVICE std::uint32_t pair(int i) const {
    const std::uint32_t values = Fields::pair(run_.words[i / 2], i % 2);
    // Rounded to bf16, the factor would be off by up to 2^-8, the same way for a whole block.
    if constexpr (Math::kIsBf16) return Math::fma(values, high_, Math::multiply(values, low_));
    return Math::multiply(values, high_);
  }

 private:
  using Math = Pairs<kType>;
  using Fields = Fp8Fields<kType>;

  Run run_;
  std::uint32_t high_;
  std::uint32_t low_ = 0;
};

template <DType kType>
class Widener<Format::fp8, kType> {
 public:
  OCTAVO_HOST_DEVICE WidenedWord widen(std::uint32_t word) {
    nans_.search(word);
    const std::uint32_t rebias = Math::of(Fields::kRebias, Fields::kRebias);
    return {Math::multiply(Fields::pair(word, 0), rebias),
            Math::multiply(Fields::pair(word, 1), rebias)};
  }

  OCTAVO_HOST_DEVICE bool has_met_nan() const { return nans_.has_found(); }

 private:
  using Math = Pairs<kType>;
  using Fields = Fp8Fields<kType>;

  NanFinder nans_;
};

}  // namespace octavo::gpu::sm80

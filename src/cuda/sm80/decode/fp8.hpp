// From FP8 weights to bf16 or fp16.
#pragma once

#include <cstdint>

#include "cuda/sm80/decode/decoder.hpp"

namespace octavo::gpu::sm80 {

/// A code's exponent and mantissa move to the same fields of the wider type, subnormals too. The
/// factor makes up for the difference between the two biases.
template <DType kType>
class RunDecoder<Format::fp8, kType> {
 public:
  OCTAVO_HOST_DEVICE RunDecoder(const Run& run, float factor) : run_(run) {
    factor = has_nan(run) ? from_bits(kFp32Magnitude) : factor * kRebias;
    high_ = Math::of(factor, factor);
    if constexpr (Math::kIsBf16) {
      const float rest = factor - from_bits(high_ << 16);
      low_ = Math::of(rest, rest);
    }
  }

  OCTAVO_HOST_DEVICE std::uint32_t pair(int i) const {
    const std::uint32_t sign_extended = permute(run_.words[i / 2], 0, i % 2 == 0 ? 0x9180 : 0xB3A2);
    const std::uint32_t values = sign_extended << kShift & (0x8000'8000 | 0x007F'007F << kShift);
    // Rounded to bf16, the factor would be off by up to 2^-8, the same way for a whole block.
    if constexpr (Math::kIsBf16) return Math::fma(values, high_, Math::multiply(values, low_));
    return Math::multiply(values, high_);
  }

 private:
  using Math = Pairs<kType>;
  static constexpr int kShift = Math::kIsBf16 ? 4 : 7;
  static constexpr float kRebias = Math::kIsBf16 ? 0x1p120F : 0x1p8F;

  /// Adding 1 changes the sign bit of no code but a NaN. One NaN spoils all its channel's sums, so
  /// it may as well spoil its run, which is cheaper than to decode it.
  OCTAVO_HOST_DEVICE static bool has_nan(const Run& run) {
    std::uint32_t changes = 0;
    for (const std::uint32_t word : run.words) changes |= word ^ (word + 0x0101'0101);
    return (changes & 0x8080'8080) != 0;
  }

  Run run_;
  std::uint32_t high_;
  std::uint32_t low_ = 0;
};

}  // namespace octavo::gpu::sm80

// Portable conversions between fp32 and the narrow formats. All round to nearest even.
#pragma once

#include <cstdint>
#include <cstring>

#include "numeric/host_device.hpp"

namespace octavo {

inline constexpr std::uint32_t kFp32Magnitude = 0x7FFF'FFFF;  // Also the NaN that GPUs produce.
inline constexpr std::uint32_t kFp32Infinity = 0x7F80'0000;
inline constexpr int kFp32MantissaBits = 23;
inline constexpr int kFp32Bias = 127;

OCTAVO_HOST_DEVICE std::uint32_t to_bits(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

OCTAVO_HOST_DEVICE float from_bits(std::uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

/// A format without infinities saturates, and spends only its largest code on NaN.
template <class Storage, int kMantissaBits, int kBias, bool kHasInfinity>
class Minifloat {
 public:
  using Code = Storage;

  OCTAVO_HOST_DEVICE static Code encode(float value) {
    const std::uint32_t magnitude = to_bits(value) & kFp32Magnitude;
    if (magnitude > kFp32Infinity) return kNan;
    std::uint32_t code = 0;
    if (magnitude < kSmallestNormal) {
      // The sum's last place is this format's subnormal step, so the adder does the rounding.
      code = to_bits(from_bits(magnitude) + from_bits(kSubnormalAnchor)) - kSubnormalAnchor;
    } else {
      const std::uint32_t odd = (magnitude >> kDroppedBits) & 1;
      code = (magnitude - kRebias + (1U << (kDroppedBits - 1)) - 1 + odd) >> kDroppedBits;
    }
    return static_cast<Code>((to_bits(value) >> 31 << kSignBit) | (code < kTop ? code : kTop));
  }

  OCTAVO_HOST_DEVICE static float decode(Code code) {
    const std::uint32_t magnitude = code & kNan;
    std::uint32_t bits = (magnitude << kDroppedBits) + kRebias;
    if (magnitude > kTop) {
      bits = kFp32Magnitude;
    } else if (kHasInfinity && magnitude == kTop) {
      bits = kFp32Infinity;
    } else if (bits < kSmallestNormal) {
      bits = to_bits(from_bits(kSubnormalAnchor + magnitude) - from_bits(kSubnormalAnchor));
    }
    return from_bits(bits | (std::uint32_t{code} >> kSignBit << 31));
  }

 private:
  static constexpr int kSignBit = 8 * sizeof(Code) - 1;
  static constexpr int kDroppedBits = kFp32MantissaBits - kMantissaBits;
  static constexpr std::uint32_t kNan = (1U << kSignBit) - 1;
  /// Where overflow lands: infinity, or else the largest finite value.
  static constexpr std::uint32_t kTop =
      kHasInfinity ? kNan >> kMantissaBits << kMantissaBits : kNan - 1;
  // As fp32 bits:
  static constexpr std::uint32_t kRebias = (kFp32Bias - kBias) << kFp32MantissaBits;
  static constexpr std::uint32_t kSmallestNormal = kRebias + (1U << kFp32MantissaBits);
  static constexpr std::uint32_t kSubnormalAnchor =
      kSmallestNormal + (kDroppedBits << kFp32MantissaBits);
};

using Fp8 = Minifloat<std::uint8_t, 3, 7, false>;
using Fp16 = Minifloat<std::uint16_t, 10, 15, true>;
using Bf16 = Minifloat<std::uint16_t, 7, 127, true>;

}  // namespace octavo

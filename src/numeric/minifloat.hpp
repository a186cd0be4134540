// Portable conversions between fp32 and the narrow formats. All round to nearest even.
#pragma once

#include <cmath>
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

  // Both work out every case and then select, which compilers can vectorise.

  OCTAVO_HOST_DEVICE static Code encode(float value) {
    const std::uint32_t magnitude = to_bits(value) & kFp32Magnitude;
    const std::uint32_t odd = (magnitude >> kDroppedBits) & 1;
    std::uint32_t code =
        (magnitude - kRebias + (1U << (kDroppedBits - 1)) - 1 + odd) >> kDroppedBits;
    if constexpr (kRebias != 0) {
      // The sum's last place is this format's subnormal step, so the adder does the rounding.
      const std::uint32_t subnormal =
          to_bits(from_bits(magnitude) + from_bits(kSubnormalAnchor)) - kSubnormalAnchor;
      code = from_bits(magnitude) < from_bits(kSmallestNormal) ? subnormal : code;
    }
    code = (to_bits(value) >> 31 << kSignBit) | (code < kTop ? code : kTop);
    return static_cast<Code>(std::isnan(value) ? kNan : code);
  }

  OCTAVO_HOST_DEVICE static float decode(Code code) {
    const std::uint32_t top = std::uint32_t{code} << (31 - kSignBit);
    if constexpr (kRebias == 0) return from_bits(top);
    std::uint32_t bits = ((top & kFp32Magnitude) >> (31 - kSignBit - kDroppedBits)) + kRebias;
    // A subnormal is read with the least exponent, and the leading 1 that this gives it is taken
    // away.
    const float normal = from_bits(bits);
    const float subnormal =
        from_bits(bits + (1U << kFp32MantissaBits)) - from_bits(kSmallestNormal);
    bits = to_bits(normal < from_bits(kSmallestNormal) ? subnormal : normal);
    const float special = from_bits(((kHasInfinity ? kTop : kNan) << kDroppedBits) + kRebias);
    bits |= normal >= special ? kFp32Infinity : 0;
    return from_bits(bits | (top & ~kFp32Magnitude));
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

/// An exponent alone. There is no zero, and byte 0 is a subnormal in fp32.
struct E8m0 {
  static constexpr std::uint8_t kNan = 0xFF;

  OCTAVO_HOST_DEVICE static float decode(std::uint8_t code) {
    if (code == kNan) return from_bits(kFp32Magnitude);
    return from_bits(code == 0 ? 1U << (kFp32MantissaBits - 1) : code << kFp32MantissaBits);
  }
};

}  // namespace octavo

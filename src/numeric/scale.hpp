// From a block's largest magnitude to its scale, and from values to quotients.
#pragma once

#include <cmath>
#include <cstdint>

#include "numeric/host_device.hpp"
#include "numeric/minifloat.hpp"
#include "octavo/quantize.hpp"

namespace octavo {

inline constexpr float kFp8Max = 448.0F;
/// Keeps every scale a normal fp32 number, so that a block of zeros never divides 0 by 0.
inline constexpr float kSmallestFloor = 1e-35F;

/// `max(amax, |value|)` for `amax >= 0`. As integers NaNs sort last, so they are never lost.
OCTAVO_HOST_DEVICE float max_magnitude(float amax, float value) {
  const std::uint32_t magnitude = to_bits(value) & kFp32Magnitude;
  return from_bits(magnitude > to_bits(amax) ? magnitude : to_bits(amax));
}

OCTAVO_HOST_DEVICE float block_scale(float amax, const QuantizeOptions& options) {
  if (to_bits(amax) > kFp32Infinity) return from_bits(kFp32Magnitude);  // One NaN everywhere.
  const float scale = max_magnitude(amax, options.floor) * (1.0F / kFp8Max);
  if (options.scale_format == ScaleFormat::fp32) return scale;
  constexpr std::uint32_t kMantissa = (1U << kFp32MantissaBits) - 1;
  return from_bits((to_bits(scale) + kMantissa) & ~kMantissa);
}

/// Divides a block's values by its scale in three instructions each, giving IEEE division's codes.
class ScaleReciprocal {
 public:
  /// Below this range the residual could underflow; above it the scale is not finite.
  OCTAVO_HOST_DEVICE static bool handles(float scale) {
    return scale >= 0x1p-60F && scale <= 0x1p120F;
  }

  OCTAVO_HOST_DEVICE explicit ScaleReciprocal(float scale)
      : scale_(scale), reciprocal_(1.0F / scale) {}

  OCTAVO_HOST_DEVICE float divide(float value) const {
    const float estimate = value * reciprocal_;
    // Subtracting the excess, rather than adding the shortfall, keeps the sign of -0.
    const float excess = fmaf(estimate, scale_, -value);
    return fmaf(-excess, reciprocal_, estimate);
  }

 private:
  float scale_;
  float reciprocal_;
};

}  // namespace octavo

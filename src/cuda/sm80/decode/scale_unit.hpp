// Keeps a code times its scale within fp16's range, whatever the scale.
#pragma once

#include <cmath>
#include <cstdint>

#include "numeric/host_device.hpp"
#include "numeric/minifloat.hpp"

namespace octavo::gpu::sm80 {

/// A channel's sums are kept in a *unit*, which is a power of two, and its weights are multiplied
/// by their scale over that unit. Within a *window* of such factors, no 8-bit code overflows fp16
/// or loses precision in it. A scale outside the window has to wait until the unit moves.
///
/// Moving down enlarges the sums. So that they cannot overflow, the unit never follows a scale
/// under 2^-64 of the channel's largest, and in fp16 such a block counts for nothing.
class ScaleUnit {
 public:
  static constexpr float kWindow = 0x1p7F;  ///< From its reciprocal up to this.

  OCTAVO_HOST_DEVICE float value() const { return reciprocal(inverse_); }

  OCTAVO_HOST_DEVICE float factor_for(float scale) const { return scale * inverse_; }

  /// Whether a scale is too small for the unit, once that has moved to suit the largest.
  OCTAVO_HOST_DEVICE bool must_wait(float scale) const {
    return fabsf(factor_for(scale)) < 1 / kWindow && fabsf(scale) > negligible_;
  }

  /// No unit suits an infinite scale, so it becomes NaN.
  OCTAVO_HOST_DEVICE static float finite_or_nan(float scale) { return fmaf(scale, 0, scale); }

  /// Moves to suit a magnitude, unless that is negligible or NaN. Returns what the sums must be
  /// multiplied by.
  OCTAVO_HOST_DEVICE float move_to(float magnitude) {
    const float before = value();
    const float power = from_bits(to_bits(magnitude) & kFp32Infinity);
    const float unit = magnitude > negligible_ ? fminf(power, 1 / kLeast) : before;
    inverse_ = reciprocal(unit);
    negligible_ = fmaxf(negligible_, unit * 0x1p-64F);
    return before * inverse_;
  }

 private:
  static constexpr float kLeast = 0x1p-126F;

  OCTAVO_HOST_DEVICE static float reciprocal(float power_of_two) {
    return from_bits(2 * to_bits(1.0F) - to_bits(power_of_two));
  }

  float inverse_ = 1 / kLeast;
  float negligible_ = kLeast;
};

}  // namespace octavo::gpu::sm80

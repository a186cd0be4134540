// The arithmetic of INT8 rows, and of results from exact sums.
#pragma once

#include <cmath>
#include <cstdint>

#include "numeric/host_device.hpp"
#include "numeric/scale.hpp"
#include "octavo/matrix.hpp"

namespace octavo::int8 {

inline constexpr int kMaxCols = 131'071;  ///< With more, an int32 sum could overflow.
inline constexpr float kInt8Max = 127.0F;

/// What a missing bias is taken to be: adding it changes no value, and no zero's sign.
inline constexpr float kNoBias = -0.0F;

/// Where channels have zeros, this takes the bias's place.
OCTAVO_HOST_DEVICE float offset(float zero, float row_sum, float bias) {
  return fmaf(-zero, row_sum, bias);
}

OCTAVO_HOST_DEVICE float result(std::int32_t sum, float channel_scale, float token_scale,
                                float bias) {
  return fmaf(static_cast<float>(sum), channel_scale * token_scale, bias);
}

/// A row's scale, before it is rounded to its type. It is too large for that to make it zero.
OCTAVO_HOST_DEVICE float row_scale(float amax, float floor, DType stored) {
  if (to_bits(amax) > kFp32Infinity) return from_bits(kFp32Magnitude);  // One NaN everywhere.
  const float scale = max_magnitude(amax, floor) / kInt8Max;
  constexpr float kLeastFp16 = 0x1p-24F;
  return stored == DType::fp16 && scale < kLeastFp16 ? kLeastFp16 : scale;
}

/// Of the values as they were quantised. A channel's zero must cancel in the very codes that were
/// multiplied: with the sum of the original values, their rounding errors would count threefold.
OCTAVO_HOST_DEVICE float row_sum(std::int64_t sum_of_codes, float scale) {
  return static_cast<float>(sum_of_codes) * scale;
}

/// A NaN gives 0. Its row's scale shows it.
OCTAVO_HOST_DEVICE int code_of(float quotient) {
  constexpr float kRounder = 0x1.8p23F;  // The sum's last place is 1, so the adder rounds.
  // Masks, as compilers vectorise a chain of conditions badly.
  const std::uint32_t magnitude = to_bits(quotient) & kFp32Magnitude;
  const std::uint32_t unless_nan = 0 - ((magnitude - kFp32Infinity - 1) >> 31);
  const std::uint32_t clamped = magnitude < to_bits(kInt8Max) ? magnitude : to_bits(kInt8Max);
  const float value = copysignf(from_bits(clamped & unless_nan), quotient);
  return static_cast<int>(to_bits(value + kRounder) - to_bits(kRounder));
}

}  // namespace octavo::int8

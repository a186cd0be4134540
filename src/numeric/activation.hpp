// The arithmetic of the fused quantisers. It uses only operations that IEEE 754 defines exactly, in
// a stated order, so every back end gives the same bits. A library's `exp` would not.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "numeric/host_device.hpp"
#include "numeric/minifloat.hpp"

namespace octavo {

/// `value / (1 + exp(-x))`, to within 1e-6 of its size unless the sigmoid is smaller than 1e-37.
/// An `x` of NaN counts as a large number.
OCTAVO_HOST_DEVICE float times_sigmoid(float value, float x) {
  // exp(-|x|) = 2^n * exp(r). The sum's last place is 1, so the adder rounds n, and leaves n + 127
  // in the low bits. At the clamp that is 0, and so is the power.
  constexpr float kRounder = 0x1.8p23F + kFp32Bias;
  const float t = -(fabsf(x) < 88.0F ? fabsf(x) : 88.0F);  // `fminf` would not vectorise.
  const float rounded = fmaf(t, std::numbers::log2e_v<float>, kRounder);
  const float power = from_bits(to_bits(rounded) << kFp32MantissaBits);
  const float r = fmaf(kRounder - rounded, std::numbers::ln2_v<float>, t);
  const float tail =
      fmaf(fmaf(fmaf(0.00829030853F, r, 0.0418979637F), r, 0.166676372F), r, 0.499991506F);
  const float exp_r = fmaf(fmaf(tail, r, 0.999999702F), r, 1.0F);

  // The divisor lies between 1 and 2, where a parabola and two Newton steps give its reciprocal.
  const float divisor = fmaf(exp_r, power, 1.0F);
  float reciprocal = fmaf(fmaf(32.0F / 99, divisor, -16.0F / 11), divisor, 70.0F / 33);
  reciprocal = fmaf(fmaf(-divisor, reciprocal, 1.0F), reciprocal, reciprocal);
  reciprocal = fmaf(fmaf(-divisor, reciprocal, 1.0F), reciprocal, reciprocal);
  return (x < 0 ? value * (exp_r * power) : value) * reciprocal;
}

OCTAVO_HOST_DEVICE float silu(float x) { return times_sigmoid(x, x); }

/// Unlike `fminf`, keeps a NaN.
OCTAVO_HOST_DEVICE float at_most(float value, float limit) { return value > limit ? limit : value; }
OCTAVO_HOST_DEVICE float within(float value, float limit) {
  return fabsf(value) > limit ? copysignf(limit, value) : value;
}

/// A `limit` of 0 is none.
OCTAVO_HOST_DEVICE float gated(float gate, float up, float limit) {
  return limit > 0 ? silu(at_most(gate, limit)) * within(up, limit) : silu(gate) * up;
}

/// A row's squares are summed in runs of `kNormRun` values, which are dealt in
/// turn to `kNormSums` running sums. Those are then added in neighbouring pairs, the pairs' sums
/// likewise, and so on.
inline constexpr int kNormRun = 16;
inline constexpr int kNormSums = 512;

/// NaN if the squares overflowed: a factor of 0 would hide that.
OCTAVO_HOST_DEVICE float inverse_rms(float sum_of_squares, std::int64_t count, float epsilon) {
  if (to_bits(sum_of_squares) == kFp32Infinity) return from_bits(kFp32Magnitude);
  return 1.0F / sqrtf(sum_of_squares / static_cast<float>(count) + epsilon);
}

}  // namespace octavo

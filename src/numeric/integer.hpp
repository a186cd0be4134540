// Index arithmetic.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "numeric/host_device.hpp"

namespace octavo {

inline constexpr std::int64_t kMaxExtent = std::numeric_limits<std::int32_t>::max();

/// For `value >= 0` and `divisor > 0`. Cannot overflow.
template <class Int>
OCTAVO_HOST_DEVICE constexpr Int ceil_div(Int value, std::type_identity_t<Int> divisor) {
  return value == 0 ? 0 : (value - 1) / divisor + 1;
}

template <class Int>
OCTAVO_HOST_DEVICE constexpr Int round_up(Int value, std::type_identity_t<Int> multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// Brings an index that may be wild into the range from 0 to `most`.
OCTAVO_HOST_DEVICE constexpr int clamp_index(std::int64_t value, int most) {
  if (value <= 0) return 0;
  return static_cast<int>(value < most ? value : most);
}

/// Divides non-negative ints by a multiply and a shift: a GPU has no divide instruction.
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(int value)
      : value_(value),
        shift_(std::bit_width(static_cast<std::uint32_t>(value - 1))),
        // The low 32 bits of a 33-bit reciprocal, rounded up; `quotient` adds the top bit's share.
        multiplier_(static_cast<std::uint32_t>((std::uint64_t{1} << (32 + shift_)) / value + 1)) {}

  OCTAVO_HOST_DEVICE constexpr int value() const { return value_; }

  OCTAVO_HOST_DEVICE constexpr int quotient(int dividend) const {
    const auto bits = static_cast<std::uint32_t>(dividend);
    const auto high = static_cast<std::uint32_t>((std::uint64_t{bits} * multiplier_) >> 32);
    return static_cast<int>((high + bits) >> shift_);
  }

  OCTAVO_HOST_DEVICE constexpr int remainder(int dividend) const {
    return dividend - quotient(dividend) * value_;
  }

 private:
  int value_ = 1;
  std::uint32_t shift_ = 0;
  std::uint32_t multiplier_ = 1;
};

}  // namespace octavo

// What every architecture's cost model shares. Times are in microseconds.
#pragma once

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "plan/request.hpp"

namespace octavo::plan {

/// The longest of several overlapping times, and a little more where two come close.
inline double bottleneck(std::initializer_list<double> times) {
  const double longest = std::max(times);
  double sum = 0;
  for (const double time : times) {
    const double square = (time / longest) * (time / longest);
    sum += square * square * square * square;
  }
  return longest * std::sqrt(std::sqrt(std::sqrt(sum)));
}

/// What the quantiser adds if it must run first: its launch, and two bytes in and one out.
inline double quantizer_microseconds(const Request& request, double launch) {
  if (!request.awaits_quantizer) return 0;
  return launch + 3.0 * request.m * request.k / request.target.memory_bytes;
}

}  // namespace octavo::plan

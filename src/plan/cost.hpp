// What every architecture's cost model shares. Times are in microseconds.
#pragma once

#include <cmath>
#include <initializer_list>

#include "plan/request.hpp"

namespace octavo::plan {

/// The longest of several overlapping times, and somewhat more where two come close. It is their
/// norm with a power of `2^kSquarings`, so fewer squarings stand for a worse overlap.
template <int kSquarings = 3>
double bottleneck(std::initializer_list<double> times) {
  double sum = 0;
  for (double time : times) {
    for (int i = 0; i < kSquarings; ++i) time *= time;
    sum += time;
  }
  for (int i = 0; i < kSquarings; ++i) sum = std::sqrt(sum);
  return sum;
}

/// What the quantiser adds if it must run first: its launch, and two bytes in and one out.
inline double quantizer_microseconds(const Request& request, double launch) {
  if (!request.awaits_quantizer) return 0;
  return launch + 3.0 * request.m * request.k / request.target.memory_bytes;
}

}  // namespace octavo::plan

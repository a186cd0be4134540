// What turns a problem, and each kind of launch that the planner offers, into kernel parameters.
#pragma once

#include <cstddef>

#include "cuda/runtime/device.hpp"
#include "plan/plan.hpp"
#include "plan/problem.hpp"

namespace octavo::gpu {

/// Where a launch goes, and with what.
struct Queue {
  DeviceScope device;
  void* stream;
  bool overlaps;
  std::byte* workspace;
};

void launch_matmul(const Problem& problem, const plan::SlowLaunch& slow, const Queue& queue);
void launch_matmul(const Problem& problem, const plan::sm80::Launch& launch, const Queue& queue);
void launch_matmul(const Problem& problem, const plan::sm90::Launch& launch, const Queue& queue);

}  // namespace octavo::gpu

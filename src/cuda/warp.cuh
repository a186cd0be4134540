// A warp as the lanes that read a grouped schedule together.
#pragma once

#include <cstdint>

#include "cuda/element.cuh"

namespace octavo::gpu {

/// The device's counterpart of `plan::OneLane`. The whole warp takes part in every call.
struct WarpLanes {
  static constexpr int kCount = 32;

  __device__ static int index() { return static_cast<int>(threadIdx.x % kCount); }
  __device__ static int min(int value) { return __reduce_min_sync(kAllLanes, value); }

  /// The sum over this lane and those before it.
  __device__ static std::uint32_t running_sum(std::uint32_t value) {
#pragma unroll
    for (int distance = 1; distance < kCount; distance *= 2) {
      const std::uint32_t before = __shfl_up_sync(kAllLanes, value, distance);
      if (index() >= distance) value += before;
    }
    return value;
  }

  template <class T>
  __device__ static T from(int lane, T value) {
    return __shfl_sync(kAllLanes, value, lane);
  }
};

}  // namespace octavo::gpu

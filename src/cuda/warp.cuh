// What the lanes of a warp do together.
#pragma once

#include <cstdint>

#include "cuda/element.cuh"

namespace octavo::gpu {

/// The same value, but ptxas cannot see how it was made. So it stays in a register, where a loop
/// would otherwise work it out again from slow special registers and constants.
__device__ __forceinline__ std::uint32_t kept(std::uint32_t value) {
  return __shfl_xor_sync(kAllLanes, value, 0);
}

template <class T>
__device__ __forceinline__ const T* kept(const T* pointer) {
  const auto address = __shfl_xor_sync(kAllLanes, reinterpret_cast<std::uintptr_t>(pointer), 0);
  return reinterpret_cast<const T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// The warp's index in its block. The shuffle lets the compiler keep it in a uniform register.
__device__ __forceinline__ int uniform_warp() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 32), 0);
}

/// The device's counterpart of `plan::OneLane`. The whole warp takes part in every call.
struct WarpLanes {
  static constexpr int kCount = 32;

  __device__ static int index() { return static_cast<int>(threadIdx.x % kCount); }
  __device__ static int min(int value) { return __reduce_min_sync(kAllLanes, value); }
  __device__ static unsigned ballot(bool vote) { return __ballot_sync(kAllLanes, vote ? 1 : 0); }

  __device__ static int sum(int value) {
    return static_cast<int>(__reduce_add_sync(kAllLanes, value));  // clang's takes only unsigned.
  }

  /// The sum over this lane and those before it.
  template <class T>
  __device__ static T running_sum(T value) {
#pragma unroll
    for (int distance = 1; distance < kCount; distance *= 2) {
      const T before = __shfl_up_sync(kAllLanes, value, distance);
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

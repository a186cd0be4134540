// Sums over a block's first threads.
#pragma once

#include <cstdint>

#include "cuda/ptx/math.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/warp.cuh"

namespace octavo::gpu {

/// It lies in shared memory. Its one barrier does not guard its next use, so the threads must pass
/// another between any two.
template <class T, int kThreads>
class BlockScan {
 public:
  struct Sums {
    T before;  ///< Over the threads with lower indices.
    T total;
  };

  __device__ Sums of(T value) {
    const int warp = static_cast<int>(threadIdx.x / WarpLanes::kCount);
    const int lane = WarpLanes::index();
    const T within_warp = running_sum(value);
    if (lane == WarpLanes::kCount - 1) totals_[warp] = within_warp;
    ptx::wait_for_first<kThreads>();
    const T own = lane < kWarps ? totals_[lane] : 0;
    return {sum(lane < warp ? own : 0) + within_warp - value, sum(own)};
  }

  /// Over this lane and those before it.
  __device__ static int running_sum(int value) {
#pragma unroll
    for (int distance = 1; distance < WarpLanes::kCount; distance *= 2) {
      ptx::add_from_below(value, distance);
    }
    return value;
  }

  __device__ static std::int64_t running_sum(std::int64_t value) {
    return WarpLanes::running_sum(value);
  }

 private:
  static constexpr int kWarps = kThreads / WarpLanes::kCount;

  __device__ static int sum(int value) { return WarpLanes::sum(value); }

  /// The instruction takes only words, so this adds in two parts. The sum must be below 2^57.
  __device__ static std::int64_t sum(std::int64_t value) {
    constexpr int kLowBits = 26;
    return (std::int64_t{sum(static_cast<int>(value >> kLowBits))} << kLowBits) +
           sum(static_cast<int>(value & ((1 << kLowBits) - 1)));
  }

  T totals_[kWarps];
};

}  // namespace octavo::gpu

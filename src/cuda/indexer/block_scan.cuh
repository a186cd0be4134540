// Sums over a block's threads.
#pragma once

#include "cuda/warp.cuh"

namespace octavo::gpu {

/// It lies in shared memory. Its one barrier does not guard its next use, so the block must pass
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
    const T within_warp = WarpLanes::running_sum(value);
    if (lane == WarpLanes::kCount - 1) totals_[warp] = within_warp;
    __syncthreads();
    const T own = lane < kWarps ? totals_[lane] : 0;
    const T running = WarpLanes::running_sum(own);
    return {WarpLanes::from(warp, running - own) + within_warp - value,
            WarpLanes::from(kWarps - 1, running)};
  }

 private:
  static constexpr int kWarps = kThreads / WarpLanes::kCount;

  T totals_[kWarps];
};

}  // namespace octavo::gpu

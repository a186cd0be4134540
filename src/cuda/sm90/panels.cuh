// A consumer warp's own panels of shared memory, through which its results leave.
#pragma once

#include <cstddef>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/tiling.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class Panels {
 public:
  __device__ Panels(const plan::SharedLayout& layout, const Seat& seat)
      : layout_(layout), seat_(seat) {}

  __device__ int count() const { return layout_.panels; }

  __device__ std::byte* operator[](int index) const { return of(seat_.warp, index); }

  __device__ std::byte* of(int warp, int index) const {
    return seat_.shared_at(layout_.panels_offset + (warp * count() + index) * T::kPanelBytes);
  }

  /// Waits until TMA has read the panels: before they are reused, and before the block exits.
  __device__ static void reclaim() {
    ptx::wait_for_store_reads();
    __syncwarp();
  }

 private:
  const plan::SharedLayout& layout_;
  const Seat& seat_;
};

}  // namespace octavo::gpu::sm90

// A consumer warp's own buffers of shared memory, through which its results leave.
#pragma once

#include <cstddef>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/pipeline/thread.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class Staging {
 public:
  __device__ Staging(const Ring& ring, const Thread& thread)
      : layout_(ring.layout), thread_(thread) {}

  __device__ int count() const { return T::kSwapped ? T::kUsefulBuffers : layout_.buffers; }

  __device__ std::byte* operator[](int index) const { return of(thread_.warp, index); }

  __device__ std::byte* of(int warp, int index) const {
    return thread_.shared_at(layout_.staging_offset + (warp * count() + index) * T::kBufferBytes);
  }

  /// Waits until TMA has read the buffers: before they are reused, and before the block exits.
  __device__ static void reclaim() {
    ptx::wait_for_store_reads();
    __syncwarp();
  }

 private:
  const SharedLayout& layout_;
  const Thread& thread_;
};

}  // namespace octavo::gpu::sm90

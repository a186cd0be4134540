// A buffer that passes between two roles once for each tile, or *round*.
//
//   writers: wait_until_empty -> write -> fill
//   readers: wait_until_full  -> read  -> release
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/sm90/pipeline/thread.cuh"

namespace octavo::gpu::sm90 {

class Handover {
 public:
  /// From the warp that loads them to the consumers.
  __device__ static Handover of_factors(const Ring& ring, const Thread& thread) {
    return {ring, thread, 0};
  }

  /// From a warpgroup to the store warp.
  __device__ static Handover of_staging(const Ring& ring, const Thread& thread, int warpgroup) {
    return {ring, thread, 1 + warpgroup};
  }

  /// One thread calls this, before `ptx::publish_barriers`.
  __device__ void init(int writers, int readers) const {
    ptx::init(full_, writers);
    ptx::init(empty(), readers);
  }

  /// Before the first round, that parity counts as complete.
  __device__ void wait_until_empty(std::uint32_t round) const { ptx::wait(empty(), ~round & 1); }
  __device__ void fill() const { ptx::arrive(full_); }
  __device__ void wait_until_full(std::uint32_t round) const { ptx::wait(full_, round & 1); }
  __device__ void release() const { ptx::arrive(empty()); }

 private:
  __device__ Handover(const Ring& ring, const Thread& thread, int index)
      : full_(thread.shared_at<ptx::Barrier>(ring.layout.handovers_offset) + 2 * index) {}

  __device__ ptx::Barrier* empty() const { return full_ + 1; }

  ptx::Barrier* full_;
};

}  // namespace octavo::gpu::sm90

// A thread's coordinates in its block and in its tile.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/element.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/sm90/pipeline/tiling.cuh"

namespace octavo::gpu::sm90 {

__device__ __forceinline__ std::uint32_t shared_memory_start() {
  extern __shared__ __align__(1024) std::byte memory[];
  return ptx::shared_address(memory);
}

struct Thread {
  /// The shuffle proves to the compiler that this is uniform, so what follows from it stays in
  /// uniform registers, where wgmma and TMA want their operands.
  int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kWarpSize, 0);
  int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  /// Shuffled so that it stays in a register. Otherwise loops recompute it from a slow special one.
  std::uint32_t shared = __shfl_sync(kAllLanes, shared_memory_start() + lane, 0);

  template <class Value = std::byte>
  __device__ Value* shared_at(int offset) const {
    return ptx::shared_pointer<Value>(shared + offset);
  }

  __device__ int warpgroup() const { return warp / kWarpsPerGroup; }

  template <class T>
  __device__ int slice() const {
    return T::kSlices > 1 ? warpgroup() : 0;
  }

  /// The first row of one of this warpgroup's MMA tiles.
  template <class T>
  __device__ int mma_row(int mma_tile = 0) const {
    return ((warpgroup() - slice<T>()) * T::kMmaTiles + mma_tile) * kMmaRows;
  }

  /// The first row of this warp's part of it.
  template <class T>
  __device__ int warp_row(int mma_tile = 0) const {
    return mma_row<T>(mma_tile) + warp % kWarpsPerGroup * kWarpRows;
  }

  /// Value `i` of a fragment lies at row `row() + 8 * (i / 2)`, column `col() + i % 2`. The
  /// compiler cannot tell that a lane is positive, so a division would cost it registers.
  __device__ int row() const { return lane >> 2; }
  __device__ int col() const { return (lane & 3) * 2; }
};

}  // namespace octavo::gpu::sm90

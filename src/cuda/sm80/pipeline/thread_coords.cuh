// A thread's place in its block, and its view of shared memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/element.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/sm80/pipeline/tiling.cuh"
#include "cuda/warp.cuh"

namespace octavo::gpu::sm80 {

template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(plan::kBankBytes) std::byte memory[];
  return reinterpret_cast<T*>(memory);
}

template <class T>
__device__ __forceinline__ T& shared_at(std::uint32_t address) {
  return *ptx::shared_pointer<T>(address);
}

struct ThreadCoords {
  template <class T>
  __device__ ThreadCoords(T /*tiling*/, const Layout& layout) {
    lane = static_cast<int>(kept(threadIdx.x) % kWarpSize);
    // These shuffles also show the compiler that the whole warp agrees.
    shared = __shfl_sync(kAllLanes, ptx::shared_address(shared_memory<std::byte>()) + lane, 0);
    warp = uniform_warp();
    if constexpr (T::kHasFixedWidth) {
      slice = static_cast<int>(warp / unsigned{T::kSliceWarps});
      column = static_cast<int>(warp % unsigned{T::kSliceWarps});
    } else {
      slice = layout.slice_warps.quotient(warp);
      column = layout.slice_warps.remainder(warp);
    }
  }

  int lane;
  std::uint32_t shared;
  int warp;
  int slice;
  int column;  ///< Which of its slice's warps this is.

  /// The thread's first row and column in a fragment.
  __device__ int row() const { return lane / 4; }
  __device__ int col() const { return lane % 4 * 2; }

  __device__ int first_channel(const plan::Tile& tile) const {
    return tile.first_channel + column * kWarpChannels;
  }

  /// The fragment of tokens that this warp loads for its slice, at this turn.
  template <class T>
  __device__ int own_fragment(int turn) const {
    return column + turn * T::kSliceWarps;
  }

  /// A lane sees to the scales of one of the tokens that its warp loads.
  template <class T>
  __device__ int own_token() const {
    return own_fragment<T>(lane / kMmaTokens) * kMmaTokens + lane % kMmaTokens;
  }
};

}  // namespace octavo::gpu::sm80

// A wgmma's width is fixed in its instruction, so each mainloop is compiled for every width.
#pragma once

#include "cuda/sm90/moe/shared.cuh"

namespace octavo::gpu::tiled {

/// Calls `visit.template operator()<kCols>()` with the narrowest width that holds the rows.
template <class T, int kCols = kTokenStep>
__device__ __forceinline__ void with_width(int rows, auto visit) {
  if constexpr (kCols < T::kMostTokens) {
    if (rows > kCols) return with_width<T, kCols + kTokenStep>(rows, visit);
  }
  visit.template operator()<kCols>();
}

/// An MMA tile's sums for its first `kCols` tokens.
template <int kCols, int kCount>
__device__ __forceinline__ auto& first_of(float (&sums)[kCount]) {
  static_assert(kCols / 2 <= kCount);
  return reinterpret_cast<float (&)[kCols / 2]>(sums);
}

}  // namespace octavo::gpu::tiled

// Adds up the sums of a block's two slices. Each takes half of the subtiles, so both share the rest
// of the epilogue.
#pragma once

#include "cuda/sm90/epilogue/staging.cuh"

namespace octavo::gpu::sm90 {

/// Returns the subtiles for which this warp then holds the block's totals.
template <class T>
__device__ __forceinline__ Subtiles add_up_slices(const Ring& ring, const Thread& thread,
                                                  float (&sums)[T::kCols / 2]) {
  static_assert(T::kSlices == 2 && T::kSliceWarps == kWarpsPerGroup && T::kSwapped);
  constexpr int kHalf = ceil_div(T::kSubtiles, 2);
  constexpr int kFragments = T::kFragments / T::kSubtiles;  // In a subtile.
  constexpr unsigned kFirstHalf = (1U << kHalf) - 1;
  const Subtiles held{thread.slice<T>() == 0 ? kFirstHalf : (1U << T::kSubtiles) - 1 - kFirstHalf};
  const auto place = [&](int warp, int fragment) {
    return reinterpret_cast<float4*>(Staging<T>(ring, thread).of(warp, 0)) +
           fragment % (kHalf * kFragments) * kWarpSize + thread.lane;
  };

#pragma unroll
  for (int i = 0; i < T::kFragments; ++i) {
    if (held.has(i / kFragments)) continue;
    const float* four = sums + 4 * i;
    *place(thread.warp ^ T::kSliceWarps, i) = {four[0], four[1], four[2], four[3]};
  }
  ptx::wait_for_group<T::kConsumerThreads, 1>(0);
#pragma unroll
  for (int i = 0; i < T::kFragments; ++i) {
    if (!held.has(i / kFragments)) continue;
    const auto other = bit_cast<Pack<float, 4>>(float4{*place(thread.warp, i)});
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[4 * i + j] += other.values[j];
  }
  __syncwarp();  // The results leave through the same buffer.
  return held;
}

}  // namespace octavo::gpu::sm90

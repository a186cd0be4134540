// A run of 16-bit values that stays in registers, two to each, until it is needed as floats.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/quant/block.cuh"
#include "numeric/activation.hpp"

namespace octavo::gpu {

/// The values are held as words, or the compiler would give each a register of its own.
template <class T, int kCount = kNormRun>
struct PairedRun {
  Pack<std::uint32_t, kCount / 2> words;
};

template <class T, int kCount>
__device__ __forceinline__ float max_magnitude(float amax, const PairedRun<T, kCount>& run) {
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  Pair most = bit_cast<Pair>(0U);
#pragma unroll
  for (const std::uint32_t word : run.words.values) {
    most = __hmax2_nan(most, __habs2(bit_cast<Pair>(word)));
  }
  return ptx::max_or_nan(amax, static_cast<float>(__hmax_nan(most.x, most.y)));
}

template <class T, int kCount>
__device__ __forceinline__ Pack<float, kCount> widened(const PairedRun<T, kCount>& run) {
  Pack<float, kCount> wide;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const std::uint32_t word = run.words.values[i / 2];
    const float2 pair = std::is_same_v<T, __half>
                            ? __half22float2(bit_cast<__half2>(word))
                            : float2{from_bits(word << 16), from_bits(word & 0xFFFF'0000)};
    wide.values[i] = pair.x;
    wide.values[i + 1] = pair.y;
  }
  return wide;
}

template <int kRun>
__device__ __forceinline__ Pack<float, kRun> widened(const Pack<float, kRun>& run) {
  return run;
}

}  // namespace octavo::gpu

// The steps that every quantiser takes on a run of neighbouring values.
#pragma once

#include <cstdint>

#include "cuda/element.cuh"
#include "cuda/ptx/math.cuh"
#include "numeric/scale.hpp"

namespace octavo::gpu {

/// Values in one wide access: 16 bytes of a 16-bit type in, 8 bytes of codes out.
inline constexpr int kWideRun = 8;

template <class T, int kCount>
__device__ __forceinline__ Pack<float, kCount> load_run(const T* first) {
  const auto stored = *reinterpret_cast<const Pack<T, kCount>*>(first);
  Pack<float, kCount> run;
#pragma unroll
  for (int i = 0; i < kCount; ++i) run.values[i] = static_cast<float>(stored.values[i]);
  return run;
}

template <int kCount>
__device__ __forceinline__ float max_magnitude(float amax, const Pack<float, kCount>& run) {
#pragma unroll
  for (const float value : run.values) amax = ptx::max_or_nan(amax, fabsf(value));
  return amax;
}

/// The largest value in each aligned group of `lanes`, a power of two. The whole warp takes part.
__device__ __forceinline__ float max_across_lanes(float amax, int lanes) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance < lanes) amax = ptx::max_or_nan(amax, __shfl_xor_sync(kAllLanes, amax, distance));
  }
  return amax;
}

/// Turns a block's values into codes.
class Encoder {
 public:
  __device__ explicit Encoder(float scale) : scale_(scale), reciprocal_(scale) {}

  template <int kCount>
  __device__ void store(Fp8::Code* first, Pack<float, kCount> run) const {
    if (__builtin_expect(ScaleReciprocal::handles(scale_), 1)) {
#pragma unroll
      for (float& value : run.values) value = reciprocal_.divide(value);
    } else {
#pragma unroll
      for (float& value : run.values) value /= scale_;
    }
    if constexpr (kCount == 1) {
      *first = static_cast<Fp8::Code>(encode_fp8_pair(run.values[0], 0));
    } else {
      Pack<std::uint16_t, kCount / 2> codes;
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        codes.values[i / 2] = encode_fp8_pair(run.values[i], run.values[i + 1]);
      }
      *reinterpret_cast<decltype(codes)*>(first) = codes;
    }
  }

 private:
  float scale_;
  ScaleReciprocal reciprocal_;
};

}  // namespace octavo::gpu

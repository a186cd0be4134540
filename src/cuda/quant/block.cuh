// The steps that every quantiser takes on a run of neighbouring values.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/element.cuh"
#include "cuda/ptx/math.cuh"
#include "numeric/scale.hpp"

namespace octavo::gpu {

/// Values in one wide access: 16 bytes of a 16-bit type in, 8 bytes of codes out.
inline constexpr int kWideRun = 8;

/// About as many thread blocks as a large GPU holds at once. These may start before the preceding
/// kernel ends, and can spend their wait on the trip to memory.
inline constexpr int kFirstWaveBlocks = 1024;

/// Where a run starts. Runs of several values lie in contiguous rows, which saves a multiplication.
template <class T, int kCount, class Memory>
__device__ __forceinline__ auto* run_at(const BasicMatrix<Memory>& matrix, std::int64_t row,
                                        std::int64_t col) {
  return kCount > 1 ? element<T>(matrix, row, 0) + col : element<T>(matrix, row, col);
}

template <class To, class From, int kCount>
__device__ __forceinline__ Pack<To, kCount> convert_run(const Pack<From, kCount> from) {
  Pack<To, kCount> run;
#pragma unroll
  for (int i = 0; i < kCount; ++i) run.values[i] = static_cast<To>(from.values[i]);
  return run;
}

template <class T, int kCount>
__device__ __forceinline__ Pack<float, kCount> load_run(const T* first) {
  return convert_run<float>(*reinterpret_cast<const Pack<T, kCount>*>(first));
}

template <class T, int kCount>
__device__ __forceinline__ void store_run(T* first, const Pack<T, kCount>& run) {
  *reinterpret_cast<Pack<T, kCount>*>(first) = run;
}

/// These two are for a matrix of any float type.
template <int kCount>
__device__ __forceinline__ Pack<float, kCount> load_floats(const ConstMatrix& matrix,
                                                           std::int64_t row, std::int64_t col) {
  return with_float_type(matrix.dtype, [&]<class T>(T) {
    return load_run<T, kCount>(run_at<T, kCount>(matrix, row, col));
  });
}

template <int kCount>
__device__ __forceinline__ void store_floats(const Matrix& matrix, std::int64_t row,
                                             std::int64_t col, const Pack<float, kCount>& run) {
  with_float_type(matrix.dtype, [&]<class T>(T) {
    store_run(run_at<T, kCount>(matrix, row, col), convert_run<T>(run));
  });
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

/// The largest magnitude in the thread block. A second call must follow another barrier.
/// Magnitudes sort as their bits do, with NaN last, and a warp compares integers in one step.
__device__ __forceinline__ float max_across_threads(float amax) {
  __shared__ std::uint32_t of_warp[32];
  const unsigned lane = threadIdx.x % 32;
  const std::uint32_t own = __reduce_max_sync(kAllLanes, to_bits(amax));
  if (lane == 0) of_warp[threadIdx.x / 32] = own;
  __syncthreads();
  return from_bits(__reduce_max_sync(kAllLanes, lane < blockDim.x / 32 ? of_warp[lane] : 0));
}

/// A run's codes, in pairs unless there is only one.
template <int kCount>
using Codes = std::conditional_t<kCount == 1, Fp8::Code, Pack<std::uint16_t, (kCount + 1) / 2>>;

template <class Run>
__device__ __forceinline__ void store_codes(Fp8::Code* first, const Run& codes) {
  *reinterpret_cast<Run*>(first) = codes;
}

/// Turns a block's values into codes.
class Encoder {
 public:
  __device__ explicit Encoder(float scale) : scale_(scale), reciprocal_(scale) {}

  template <int kCount>
  __device__ Pack<float, kCount> divide(Pack<float, kCount> run) const {
    if (__builtin_expect(ScaleReciprocal::handles(scale_), 1)) {
#pragma unroll
      for (float& value : run.values) value = reciprocal_.divide(value);
    } else {
#pragma unroll
      for (float& value : run.values) value /= scale_;
    }
    return run;
  }

  template <int kCount>
  __device__ Codes<kCount> encode(Pack<float, kCount> run) const {
    run = divide(run);
    if constexpr (kCount == 1) {
      return static_cast<Fp8::Code>(encode_fp8_pair(run.values[0], 0));
    } else {
      Codes<kCount> codes;
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        codes.values[i / 2] = encode_fp8_pair(run.values[i], run.values[i + 1]);
      }
      return codes;
    }
  }

 private:
  float scale_;
  ScaleReciprocal reciprocal_;
};

/// Whether every block of `out` is made of whole wide runs, aligned there and in `x`.
inline bool has_wide_runs(const ConstMatrix& x, const Quantized& out, int run = kWideRun) {
  return out.codes.cols % run == 0 && out.block.cols % run == 0 && has_aligned_rows(x, 16) &&
         has_aligned_rows(out.codes, run);
}

/// Calls `body.template operator()<T, kRun>()` for the type and the run length.
template <int kWide, class Body>
void with_runs(DType dtype, bool wide, Body body) {
  with_float_type(dtype, [&]<class T>(T) {
    if (wide) return body.template operator()<T, kWide>();
    body.template operator()<T, 1>();
  });
}

}  // namespace octavo::gpu

// Loads, stores and conversions of elements, on sm80 and later.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <cstring>

#include "numeric/minifloat.hpp"
#include "numeric/view.hpp"
#include "octavo/matrix.hpp"

namespace octavo::gpu {

inline constexpr unsigned kAllLanes = 0xFFFF'FFFF;

/// Neighbouring elements that move in as few instructions as their alignment allows.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T values[kCount];
};

template <class To, class From>
__device__ __forceinline__ To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

/// Calls `body` with a value of the C++ type for `dtype`, which is bf16, fp16 or fp32.
#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ __forceinline__ auto with_float_type(DType dtype, Body body) {
  if (dtype == DType::bf16) return body(__nv_bfloat16{});
  if (dtype == DType::fp16) return body(__half{});
  return body(float{});
}

__device__ __forceinline__ float load_float(const ConstMatrix& matrix, std::int64_t row,
                                            std::int64_t col) {
  return with_float_type(
      matrix.dtype, [&]<class T>(T) { return static_cast<float>(*element<T>(matrix, row, col)); });
}

__device__ __forceinline__ void store_float(const Matrix& matrix, std::int64_t row,
                                            std::int64_t col, float value) {
  with_float_type(matrix.dtype,
                  [&]<class T>(T) { *element<T>(matrix, row, col) = static_cast<T>(value); });
}

/// Two values rounded to a 16-bit type, the first in the low half.
template <class T>
__device__ __forceinline__ std::uint32_t pack_pair(float first, float second) {
  if constexpr (std::is_same_v<T, __half>) {
    return bit_cast<std::uint32_t>(static_cast<__half2_raw>(__floats2half2_rn(first, second)));
  } else {
    return bit_cast<std::uint32_t>(
        static_cast<__nv_bfloat162_raw>(__floats2bfloat162_rn(first, second)));
  }
}

/// Two FP8 codes, the first in the low byte.
__device__ __forceinline__ std::uint16_t encode_fp8_pair(float first, float second) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E4M3);
#else
  return Fp8::encode(first) | Fp8::encode(second) << 8;
#endif
}

/// Exact: fp16 holds every FP8 value.
__device__ __forceinline__ __half decode_fp8(Fp8::Code code) {
  return __nv_cvt_fp8_to_halfraw(code, __NV_E4M3);
}

}  // namespace octavo::gpu

// FP8 (E4M3) codes in plain rows.
#pragma once

#include <cstdint>

#include "format/description.hpp"
#include "numeric/host_device.hpp"
#include "numeric/minifloat.hpp"
#include "numeric/pairs.hpp"
#include "numeric/view.hpp"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace octavo::format {

struct Fp8Codes {
  static constexpr Description kDescription{.name = "fp8",
                                            .stored = DType::fp8,
                                            .code_bits = 8,
                                            .byte_tokens = DType::fp8,
                                            .slots_to_halves = 20,
                                            .slots_to_scale = 12};

  OCTAVO_HOST_DEVICE static ValuePair decode(CodePair codes) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3));
    return {values.x, values.y};
#else
    return {Fp8::decode(codes & 0xFF), Fp8::decode(codes >> 8 & 0xFF)};
#endif
  }

  OCTAVO_HOST_DEVICE static ValuePair decode(CodePair codes, float scale) {
    const auto [first, second] = decode(codes);
    return {first * scale, second * scale};
  }

  /// Both values in a 16-bit type, which holds them exactly.
  template <DType kType>
  OCTAVO_HOST_DEVICE static std::uint32_t widen(CodePair codes) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    if constexpr (kType == DType::fp16) {
      const __half2_raw halves = __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3);
      return halves.x | std::uint32_t{halves.y} << 16;
    }
#endif
    const auto [first, second] = decode(codes);
    return Pairs<kType>::of(first, second);
  }

  OCTAVO_HOST_DEVICE static float value(const Weights& weights, std::int64_t n, std::int64_t k) {
    return decode(*element<std::uint8_t>(weights.codes, n, k)).first;
  }
};

}  // namespace octavo::format

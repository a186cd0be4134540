// How a run of values becomes INT8 codes.
#pragma once

#include <cstdint>

#include "cuda/ptx/math.cuh"
#include "cuda/quant/block.cuh"
#include "numeric/int8.hpp"

namespace octavo::gpu {

template <int kRun>
__device__ __forceinline__ auto encode_int8(Pack<float, kRun> run, const Encoder& encoder) {
  run = encoder.divide(run);
  if constexpr (kRun == 1) {
    return static_cast<std::int8_t>(int8::code_of(run.values[0]));
  } else {
    // As `code_of`, in fewer instructions: a NaN converts to 0, and packing clamps at the top.
    const auto rounded = [&](int i) { return max(__float2int_rn(run.values[i]), -127); };
    Pack<std::uint32_t, kRun / 4> codes;
#pragma unroll
    for (int i = 0; i < kRun; i += 4) {
      codes.values[i / 4] =
          ptx::pack_int8(rounded(i), rounded(i + 1), rounded(i + 2), rounded(i + 3));
    }
    return codes;
  }
}

__device__ __forceinline__ int add_codes(int sum, std::int8_t code) { return sum + code; }

template <int kWords>
__device__ __forceinline__ int add_codes(int sum, const Pack<std::uint32_t, kWords>& codes) {
#pragma unroll
  for (const std::uint32_t word : codes.values) {
    sum = __dp4a(static_cast<int>(word), 0x0101'0101, sum);
  }
  return sum;
}

}  // namespace octavo::gpu

// What the fused MoE kernels do to an expert's sums.
#pragma once

#include <cstdint>
#include <numbers>

#include "cuda/element.cuh"
#include "cuda/moe/launchers.hpp"
#include "cuda/ptx/special.cuh"
#include "cuda/quant/block.cuh"
#include "plan/moe_problem.hpp"

namespace octavo::gpu {

/// Whether a step's scales and zeros take a register each. `plan::is_fusable` admits no others.
template <class Decoder>
__device__ constexpr bool is_lean() {
  return sizeof(typename Decoder::Scales) <= 2 * sizeof(std::uint32_t);
}

/// Calls `visit` with a function that stores a run of results, so many columns after `col`.
template <class T>
__device__ __forceinline__ void with_result_store(const ResultRows& out, int row, int col,
                                                  auto visit) {
  if (out.is_aligned) {
    T* const first = element<T>(out, row, 0) + col;
    visit([&](int skipped, const auto& run) { store_run(first + skipped, convert_run<T>(run)); });
  } else {
    visit([&]<int kCount>(int skipped, const Pack<float, kCount>& run) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        *element<T>(out, row, col + skipped + i) = static_cast<T>(run.values[i]);
      }
    });
  }
}

template <int kCount>
__device__ __forceinline__ void store_results(const ResultRows& out, int row, int col,
                                              const Pack<float, kCount>& results) {
  with_float_type(out.dtype, [&]<class T>(T) {
    with_result_store<T>(out, row, col, [&](auto store) { store(0, results); });
  });
}

/// `value * sigmoid(slope * x)`, with the GPU's own exponential and reciprocal, which are good to
/// about 2^-21.
__device__ __forceinline__ float times_sigmoid_quickly(float value, float slope, float x) {
  const float power = ptx::quick_exp2(-std::numbers::log2e_v<float> * slope * x);
  return value * ptx::quick_reciprocal(1 + power);
}

__device__ __forceinline__ float apply(const GateFunction& function, float gate, float up) {
  return function(gate, up,
                  [](float value, float x) { return times_sigmoid_quickly(value, 1, x); });
}

}  // namespace octavo::gpu

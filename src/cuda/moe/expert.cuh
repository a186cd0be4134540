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

template <class T, int kCount>
__device__ __forceinline__ void store_results_as(const ResultRows& out, int row, int col,
                                                 const Pack<float, kCount>& results) {
  const auto run = convert_run<T>(results);
  if (out.is_aligned) return store_run(element<T>(out, row, 0) + col, run);
#pragma unroll
  for (int i = 0; i < kCount; ++i) *element<T>(out, row, col + i) = run.values[i];
}

template <int kCount>
__device__ __forceinline__ void store_results(const ResultRows& out, int row, int col,
                                              const Pack<float, kCount>& results) {
  with_float_type(out.dtype, [&]<class T>(T) { store_results_as<T>(out, row, col, results); });
}

/// With the GPU's own exponential and reciprocal, which are good to about 2^-21.
__device__ __forceinline__ float apply(const GateFunction& function, float gate, float up) {
  return function(gate, up, [](float value, float argument) {
    return value *
           ptx::quick_reciprocal(1 + ptx::quick_exp2(-std::numbers::log2e_v<float> * argument));
  });
}

/// The usual function gets code of its own, which is short and has no branch between the values.
template <int kCount>
__device__ __forceinline__ Pack<float, kCount> apply(const GateFunction& function,
                                                     Pack<float, kCount> gates,
                                                     const Pack<float, kCount>& ups) {
  const auto apply_to_all = [&](const GateFunction& known) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) gates.values[i] = apply(known, gates.values[i], ups.values[i]);
  };
  if (function.function == Gate::Function::silu && function.has_up() && function.gate_cap == 0 &&
      function.up_cap == 0) {
    apply_to_all({{.alpha = function.alpha, .up_offset = function.up_offset}, function.limit});
  } else {
    apply_to_all(function);
  }
  return gates;
}

}  // namespace octavo::gpu

// Problems with 4-bit weights, for the planners' tests.
#pragma once

#include <array>
#include <random>

#include "plan/plan.hpp"

namespace octavo::plan {

inline Problem four_bit_problem(int m, int n, int k, const FourBitFormat& format,
                                const format::Operands& operands) {
  Problem problem = Problem::of_shape(m, n, k, {1, k}, operands);
  problem.b.four_bit = format;
  return problem;
}

/// One that has kernels for these operands.
inline FourBitFormat draw_format(const format::Operands& operands, std::mt19937& random) {
  const bool by_fp8 = operands.tokens == DType::fp8;
  if (operands.weights == Format::e2m1) {
    if (!by_fp8 && random() % 2 == 0) return FourBitFormat::nvfp4();
    FourBitFormat mxfp4 = FourBitFormat::mxfp4();
    mxfp4.has_close_scales = by_fp8;
    return mxfp4;
  }
  constexpr std::array kTypes = {DType::bf16, DType::fp16, DType::fp32};
  return {(by_fp8 ? 128 : 16) << random() % 5, kTypes.at(random() % kTypes.size()),
          random() % 2 == 0};
}

}  // namespace octavo::plan

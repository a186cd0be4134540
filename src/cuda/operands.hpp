// The scales and the output, as every tuned matmul takes them.
#pragma once

#include <cstdint>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "plan/problem.hpp"

namespace octavo::gpu {

struct Scales {
  ConstMatrix tokens;
  ConstMatrix weights;
  std::int64_t expert_stride;
  int channels;
  Divisor tokens_per_block;
  Divisor channels_per_block;
  Divisor steps_per_scale;  ///< Scaling steps along K that one scale block spans.

  /// For a kernel that scales its sums after every `k_per_scale` values.
  static Scales of(const Problem& problem, int k_per_scale) {
    const int block_cols = static_cast<int>(problem.b.block.cols);
    return {.tokens = problem.a.scales,
            .weights = problem.b.scales,
            .expert_stride = problem.b.scale_stride,
            .channels = problem.n(),
            .tokens_per_block = Divisor(static_cast<int>(problem.a.block.rows)),
            .channels_per_block = Divisor(static_cast<int>(problem.b.block.rows)),
            .steps_per_scale = Divisor(ceil_div(block_cols, k_per_scale))};
  }
};

struct Destination {
  Matrix matrix;
  ConstMatrix bias;    ///< Null data where there is none.
  bool aligned_quads;  ///< Four channels can be stored at once.

  static Destination of(const Matrix& out, const ConstMatrix& bias = {}) {
    return {out, bias, has_aligned_rows(out, 4 * size_of(out.dtype))};
  }
};

}  // namespace octavo::gpu

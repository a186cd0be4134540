// The scales and the output, as every tuned matmul takes them.
#pragma once

#include <cstdint>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "plan/problem.hpp"

namespace octavo::gpu {

struct Scales {
  ConstMatrix tokens;
  std::int64_t token_gap;  ///< `Tokens::scale_gap`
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
            .token_gap = problem.a.scale_gap,
            .weights = problem.b.scales,
            .expert_stride = problem.b.scale_stride,
            .channels = problem.n(),
            .tokens_per_block = Divisor(static_cast<int>(problem.a.block.rows)),
            .channels_per_block = Divisor(static_cast<int>(problem.b.block.rows)),
            .steps_per_scale = Divisor(ceil_div(block_cols, k_per_scale))};
  }

  /// An FP8 token's first scale.
  OCTAVO_HOST_DEVICE const float* of_token(int token, int expert) const {
    return element<float>(tokens, tokens_per_block.quotient(token), 0) + expert * token_gap;
  }
};

struct Destination {
  Matrix matrix;
  ConstMatrix bias;    ///< Null data where there is none.
  ConstMatrix addend;  ///< Likewise. Only `store_quad` adds it.
  bool aligned_quads;  ///< Four channels can be stored at once.

  static Destination of(const Problem& problem) {
    const Matrix& out = problem.out;
    return {out, problem.bias, problem.addend, has_aligned_rows(out, 4 * size_of(out.dtype))};
  }
};

}  // namespace octavo::gpu

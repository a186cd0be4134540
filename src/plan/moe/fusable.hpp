// What both of the fused ways to run an MoE layer need of it.
#pragma once

#include <cstdint>

#include "plan/moe_problem.hpp"
#include "plan/request.hpp"
#include "plan/target.hpp"

namespace octavo::plan {

/// The kernels multiply rows by strides of 32 bits.
inline bool has_narrow_strides(const ConstMatrix& matrix) {
  const auto is_narrow = [&](std::int64_t stride) {
    return stride >= 0 && stride * size_of(matrix.dtype) <= kMaxExtent;
  };
  return is_narrow(matrix.row_stride) && is_narrow(matrix.col_stride);
}

/// Records with two float scales for each step take more registers than the kernels have to spare.
inline bool is_fusable(const Weights& weights) {
  const bool is_too_fine = format::has_records(weights) &&
                           size_of(weights.four_bit.scale_type) > 1 &&
                           records::layout_of(weights).group_cols() < records::kStepCols;
  return has_copyable_experts(weights) && !is_too_fine;
}

inline bool is_fusable(const MoeProblem& problem) {
  constexpr int kMultiple = 16;         // A record's channels, and a copy's bytes.
  constexpr int kMostExtent = 1 << 17;  // Products of counts then fit an int.
  const auto is_whole = [](int extent) {
    return extent > 0 && extent <= kMostExtent && extent % kMultiple == 0;
  };
  return problem.combines && problem.rows() > 0 && problem.choices.experts > 0 &&
         problem.gate_up.weights.format == problem.down.weights.format &&
         is_whole(problem.hidden()) && is_whole(problem.width()) &&
         has_copyable_rows(problem.x.codes) && has_narrow_strides(problem.x.codes) &&
         is_fusable(problem.gate_up.weights) && is_fusable(problem.down.weights);
}

}  // namespace octavo::plan

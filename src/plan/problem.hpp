// The work that the planner is told of.
#pragma once

#include <cstdint>

#include "numeric/host_device.hpp"
#include "numeric/view.hpp"
#include "octavo/grouped.hpp"
#include "octavo/matrix.hpp"
#include "octavo/w4a8.hpp"
#include "plan/groups.hpp"
#include "plan/target.hpp"

namespace octavo {

/// A validated matmul. Rows of `a` are called tokens and rows of `b` channels.
/// No block is larger than its matrix, so every extent fits an int.
struct MatmulProblem {
  ConstQuantized a;
  ConstQuantized b;
  Matrix out;
  ConstMatrix bias;  ///< Null data where there is none.
  bool batch_invariant = false;
  int max_sms = 0;
  bool constant_weights = false;

  /// Contiguous operands with no data: enough to plan with, but not to run.
  static MatmulProblem of_shape(std::int64_t m, std::int64_t n, std::int64_t k,
                                const Block& block = {128, 128}) {
    return {.a = {{nullptr, DType::fp8, m, k}, {}, {1, block.cols}},
            .b = {{nullptr, DType::fp8, n, k}, {}, block},
            .out = {nullptr, DType::bf16, m, n},
            .bias = {}};
  }

  OCTAVO_HOST_DEVICE int m() const { return static_cast<int>(a.codes.rows); }
  OCTAVO_HOST_DEVICE int n() const { return static_cast<int>(b.codes.rows); }
  OCTAVO_HOST_DEVICE int k() const { return static_cast<int>(a.codes.cols); }
  OCTAVO_HOST_DEVICE bool has_bias() const { return bias.data != nullptr; }
};

/// A validated W4A8 matmul.
struct W4A8Problem {
  ConstInt8Rows a;
  Int4Weight b;
  Matrix out;
  ConstMatrix bias;  ///< Null data where there is none.
  int max_sms = 0;
  bool constant_weights = false;

  /// Contiguous operands with no data: enough to plan with, but not to run.
  static W4A8Problem of_shape(std::int64_t m, std::int64_t n, std::int64_t k) {
    return {.a = {{nullptr, DType::int8, m, k}, {}},
            .b = {.packed = {}, .scales = {}, .rows = n, .cols = k},
            .out = {nullptr, DType::bf16, m, n},
            .bias = {}};
  }

  OCTAVO_HOST_DEVICE int m() const { return static_cast<int>(a.codes.rows); }
  OCTAVO_HOST_DEVICE int n() const { return static_cast<int>(b.rows); }
  OCTAVO_HOST_DEVICE int k() const { return static_cast<int>(b.cols); }
};

/// A validated grouped matmul.
struct GroupedProblem {
  MatmulProblem all;  ///< Every row, by the first expert.
  int experts = 0;
  std::int64_t code_stride = 0;  ///< From one expert to the next.
  std::int64_t scale_stride = 0;
  Groups groups;

  plan::GroupTable table() const { return {groups, experts, all.m()}; }

  /// One group's share of the work.
  OCTAVO_HOST_DEVICE MatmulProblem of(const plan::Group& group) const {
    MatmulProblem part = all;
    part.a = slice_rows(all.a, group.first_row, group.rows);
    part.out = slice_rows(all.out, group.first_row, group.rows);
    if (all.k() > 0) {
      part.b.codes.data = element<std::byte>(all.b.codes, 0, 0) + group.expert * code_stride;
      part.b.scales.data = element<float>(all.b.scales, 0, 0) + group.expert * scale_stride;
    }
    return part;
  }
};

}  // namespace octavo

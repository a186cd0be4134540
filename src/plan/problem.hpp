// The work that the planner and the back ends are told of.
#pragma once

#include <cstddef>
#include <cstdint>

#include "format/table.hpp"
#include "numeric/host_device.hpp"
#include "numeric/view.hpp"
#include "octavo/grouped.hpp"
#include "octavo/matrix.hpp"
#include "plan/groups.hpp"

namespace octavo {

/// A matmul's activations. FP8 codes have fp32 scales in blocks as wide as the weights', and INT8
/// codes have a scale of any float type for each row. Otherwise `codes` holds unquantised floats,
/// and there are no scales.
struct Tokens : ConstQuantized {
  ConstMatrix sums{};  ///< Of each row, where the weights have zeros and the codes are INT8.
  /// The floats that `linear` has yet to quantise into the codes, if any. A kernel that does so
  /// itself reads these, and nothing else here.
  ConstMatrix source{};
  /// In masked groups, each expert's FP8 scales lie this many elements further on than the last
  /// one's rows would have them.
  std::int64_t scale_gap = 0;
};

/// A validated matmul. Rows of `a` are called tokens and rows of `b` channels. No block is larger
/// than its matrix, so every extent fits an int. `b.zeros` is a column, as `b.scales` then is.
struct Problem {
  Tokens a;
  Weights b;
  Matrix out;
  ConstMatrix bias;  ///< Null data where there is none.
  /// Added to the results before they are rounded. It may be `out`, or have null data.
  ConstMatrix addend{};
  Groups groups{};  ///< Whose each row is, if `b` is a stack. Otherwise all rows are one group.
  bool batch_invariant = false;
  int max_sms = 0;
  bool constant_weights = false;

  /// Contiguous operands with no data: enough to plan with, but not to run.
  static Problem of_shape(std::int64_t m, std::int64_t n, std::int64_t k,
                          const Block& block = {128, 128}, const format::Operands& operands = {}) {
    return {
        .a = {{{nullptr, operands.tokens, m, k}, {}, {1, block.cols}}},
        .b = {{{nullptr, operands.description().stored, n, k}, {}, block}, operands.weights, n, k},
        .out = {nullptr, DType::bf16, m, n},
        .bias = {}};
  }

  OCTAVO_HOST_DEVICE int m() const { return static_cast<int>(a.codes.rows); }
  OCTAVO_HOST_DEVICE int n() const { return static_cast<int>(b.rows); }
  OCTAVO_HOST_DEVICE int k() const { return static_cast<int>(b.cols); }
  OCTAVO_HOST_DEVICE int experts() const { return static_cast<int>(b.experts); }
  OCTAVO_HOST_DEVICE bool has_bias() const { return bias.data != nullptr; }

  format::Operands operands() const { return {b.format, a.codes.dtype}; }
  plan::GroupTable table() const { return {groups, experts(), m()}; }

  /// One group's share of the work, as a dense problem.
  OCTAVO_HOST_DEVICE Problem of(const plan::Group& group) const {
    Problem part = *this;
    part.b.is_stack = false;
    part.b.experts = 1;
    part.a.codes = slice_rows(a.codes, group.first_row, group.rows);
    part.a.scales =
        of_expert(slice_rows(a.scales, group.first_row, group.rows), group.expert, a.scale_gap);
    part.a.sums = slice_rows(a.sums, group.first_row, group.rows);
    part.out = slice_rows(out, group.first_row, group.rows);
    if (k() > 0) {
      part.b.codes = of_expert(b.codes, group.expert, b.code_stride);
      part.b.scales = of_expert(b.scales, group.expert, b.scale_stride);
      part.b.zeros = of_expert(b.zeros, group.expert, b.scale_stride);
      part.b.group_scales = of_expert(b.group_scales, group.expert);
      part.b.group_zeros = of_expert(b.group_zeros, group.expert);
    }
    return part;
  }
};

}  // namespace octavo

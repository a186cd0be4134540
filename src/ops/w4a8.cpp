#include "octavo/w4a8.hpp"

#include "numeric/integer.hpp"
#include "numeric/w4a8.hpp"
#include "ops/matmul.hpp"
#include "ops/target.hpp"

namespace octavo {
namespace ops {
namespace {

bool is_given(const ConstMatrix& matrix) { return matrix.data != nullptr || !is_empty(matrix); }

void check_bytes(const Name& name, const ConstMatrix& matrix, std::int64_t rows,
                 std::int64_t cols) {
  constexpr int kAlignment = 16;
  check_typed(name, matrix, DType::int8);
  check_shape(name, matrix, rows, cols);
  if (!is_empty(matrix) && !has_aligned_rows(matrix, kAlignment)) {
    refuse(name, "expected contiguous rows that start on multiples of ", kAlignment,
           " bytes, got strides [", matrix.row_stride, ", ", matrix.col_stride, "] from ",
           matrix.data);
  }
}

void check_weight(std::string_view name, const Int4Weight& weight) {
  if (weight.rows < 0 || weight.rows > kMaxExtent || weight.cols < 0 ||
      weight.cols > w4a8::kMaxCols) {
    refuse({name},
           "expected N under 2^31 and K under 131072, beyond which int32 could overflow, got [",
           weight.rows, ", ", weight.cols, "]");
  }
  const std::int64_t n = round_up(weight.rows, w4a8::kPackSide);
  const std::int64_t k = round_up(weight.cols, w4a8::kGroupCols);
  check_bytes({name, "packed"}, weight.packed, n, k / 2);
  if (!is_empty(weight.packed) && weight.packed.row_stride != k / 2) {
    refuse({name, "packed"}, "expected a row stride of ", k / 2, ", got ",
           weight.packed.row_stride);
  }
  check_floats({name, "scales"}, weight.scales);
  check_shape({name, "scales"}, weight.scales, 1, n);
  if (!is_given(weight.zeros)) {
    if (is_empty(weight.packed)) return;
    check_bytes({name, "group_scales"}, weight.group_scales, k / w4a8::kGroupCols, n);
    check_bytes({name, "group_zeros"}, weight.group_zeros, k / w4a8::kGroupCols, n);
    return;
  }
  if (is_given(weight.group_scales) || is_given(weight.group_zeros)) {
    refuse({name, "zeros"}, "expected none beside the groups' scales and zeros, got both");
  }
  check_floats({name, "zeros"}, weight.zeros);
  check_shape({name, "zeros"}, weight.zeros, 1, n);
}

}  // namespace

void check_apart(const NamedMatrix& written, std::string_view name, const Int4Weight& weight) {
  check_writable(written.name, written.matrix,
                 {{{name, "packed"}, weight.packed},
                  {{name, "scales"}, weight.scales},
                  {{name, "group_scales"}, weight.group_scales},
                  {{name, "group_zeros"}, weight.group_zeros},
                  {{name, "zeros"}, weight.zeros}});
}

W4A8Problem check_layer(std::int64_t m, std::int64_t k, std::string_view weight_name,
                        const Int4Weight& weight, const Matrix& out, const MatmulOptions& options) {
  check_weight(weight_name, weight);
  check_depth(weight_name, weight.rows, weight.cols, k);
  const ConstMatrix bias = check_result(m, weight.rows, out, options);
  check_apart({{"out"}, out}, weight_name, weight);
  return {.a = {},
          .b = weight,
          .out = out,
          .bias = bias,
          .max_sms = options.max_sms,
          .constant_weights = options.constant_weights};
}

W4A8Problem check_matmul(const ConstInt8Rows& a, const Int4Weight& b, const Matrix& out,
                         const MatmulOptions& options) {
  check_int8_rows("a", a);
  W4A8Problem problem = check_layer(a.codes.rows, a.codes.cols, "b", b, out, options);
  if (is_given(b.zeros) && !is_given(a.sums) && a.codes.rows > 0) {
    refuse({"a", "sums"}, "expected each row's sum, which per-channel weights need, got none");
  }
  check_writable({"out"}, out,
                 {{{"a", "codes"}, a.codes}, {{"a", "scales"}, a.scales}, {{"a", "sums"}, a.sums}});
  problem.a = {with_plausible_stride(a.codes), a.scales, a.sums};
  return problem;
}

}  // namespace ops

void matmul(const ConstInt8Rows& a, const Int4Weight& b, const Matrix& out,
            const MatmulOptions& options, const Context& context) {
  const W4A8Problem problem = ops::check_matmul(a, b, out, options);
  ops::run_plan(problem, plan::best_plan(problem, ops::target_of(context)), context);
}

std::string explain_matmul(const ConstInt8Rows& a, const Int4Weight& b, const Matrix& out,
                           const MatmulOptions& options, const Context& context) {
  return describe(plan::best_plan(ops::check_matmul(a, b, out, options), ops::target_of(context)));
}

}  // namespace octavo

#include "ops/matmul.hpp"

#include <algorithm>

#include "ops/target.hpp"
#include "ops/validate.hpp"

namespace octavo {
namespace ops {

ConstMatrix with_plausible_stride(ConstMatrix codes) {
  if (codes.rows == 1) codes.row_stride = std::max(codes.row_stride, codes.cols);
  return codes;
}

ConstQuantized check_operand(std::string_view name, const ConstQuantized& operand) {
  ConstQuantized checked = check_quantized(name, operand);
  checked.codes = with_plausible_stride(checked.codes);
  return checked;
}

void check_depth(std::string_view name, std::int64_t rows, std::int64_t cols, std::int64_t k) {
  if (cols != k) {
    refuse({name}, "expected shape [N, ", k, "] to match the activations, got [", rows, ", ", cols,
           "]");
  }
}

void check_equal_widths(const ConstQuantized& a, const ConstQuantized& b) {
  if (a.block.cols != b.block.cols) {
    refuse({"a", "block"}, "expected a width of ", b.block.cols, " like b's, got ", a.block.cols);
  }
}

void check_max_sms(int max_sms) {
  if (max_sms < 0) refuse({"max_sms"}, "expected a positive count, or 0 for all, got ", max_sms);
}

ConstMatrix check_result(std::int64_t m, std::int64_t n, const Matrix& out,
                         const MatmulOptions& options) {
  const ConstMatrix bias = options.bias.value_or(ConstMatrix{});
  if (options.bias) {
    check_floats({"bias"}, bias);
    check_shape({"bias"}, bias, 1, n);
  }
  check_floats({"out"}, out);
  check_shape({"out"}, out, m, n);
  check_writable({"out"}, out, {{{"bias"}, bias}});
  check_max_sms(options.max_sms);
  return bias;
}

void check_apart(const NamedMatrix& written, std::string_view name, const ConstQuantized& weight) {
  check_writable(written.name, written.matrix,
                 {{{name, "codes"}, weight.codes}, {{name, "scales"}, weight.scales}});
}

MatmulProblem check_layer(std::int64_t m, std::int64_t k, std::string_view weight_name,
                          const ConstQuantized& weight, const Matrix& out,
                          const MatmulOptions& options) {
  const ConstQuantized b = check_operand(weight_name, weight);
  check_depth(weight_name, b.codes.rows, b.codes.cols, k);
  const ConstMatrix bias = check_result(m, b.codes.rows, out, options);
  check_apart({{"out"}, out}, weight_name, b);
  return {.a = {},
          .b = b,
          .out = out,
          .bias = bias,
          .batch_invariant = options.batch_invariant,
          .max_sms = options.max_sms,
          .constant_weights = options.constant_weights};
}

MatmulProblem check_matmul(const ConstQuantized& a, const ConstQuantized& b, const Matrix& out,
                           const MatmulOptions& options) {
  const ConstQuantized activations = check_operand("a", a);
  MatmulProblem problem = check_layer(a.codes.rows, a.codes.cols, "b", b, out, options);
  problem.a = activations;
  check_equal_widths(problem.a, problem.b);
  check_writable({"out"}, out, {{{"a", "codes"}, a.codes}, {{"a", "scales"}, a.scales}});
  return problem;
}

}  // namespace ops

void matmul(const ConstQuantized& a, const ConstQuantized& b, const Matrix& out,
            const MatmulOptions& options, const Context& context) {
  const MatmulProblem problem = ops::check_matmul(a, b, out, options);
  ops::run_plan(problem, plan::best_plan(problem, ops::target_of(context)), context);
}

std::string explain_matmul(const ConstQuantized& a, const ConstQuantized& b, const Matrix& out,
                           const MatmulOptions& options, const Context& context) {
  return describe(plan::best_plan(ops::check_matmul(a, b, out, options), ops::target_of(context)));
}

}  // namespace octavo

#include "ops/matmul.hpp"

#include <algorithm>

#include "cuda/backend.hpp"
#include "numeric/view.hpp"
#include "ops/target.hpp"
#include "ops/validate.hpp"
#include "reference/reference.hpp"

namespace octavo {
namespace ops {

ConstQuantized check_operand(std::string_view name, const ConstQuantized& operand) {
  ConstQuantized checked = check_quantized(name, operand);
  // A lone row's stride is arbitrary. A plausible one is kept, so that the row takes the same path
  // as the matrix that it was cut from.
  ConstMatrix& codes = checked.codes;
  if (codes.rows == 1) codes.row_stride = std::max(codes.row_stride, codes.cols);
  return checked;
}

void check_depth(std::string_view name, const ConstQuantized& weight, std::int64_t k) {
  if (weight.codes.cols != k) {
    refuse({name}, "expected shape [N, ", k, "] to match the activations, got [", weight.codes.rows,
           ", ", weight.codes.cols, "]");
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

MatmulProblem check_layer(std::int64_t m, std::int64_t k, std::string_view weight_name,
                          const ConstQuantized& weight, const Matrix& out,
                          const MatmulOptions& options) {
  const ConstQuantized b = check_operand(weight_name, weight);
  check_depth(weight_name, b, k);
  const ConstMatrix bias = options.bias.value_or(ConstMatrix{});
  if (options.bias) {
    check_floats({"bias"}, bias);
    check_shape({"bias"}, bias, 1, b.codes.rows);
  }
  check_floats({"out"}, out);
  check_shape({"out"}, out, m, b.codes.rows);
  check_writable(
      {"out"}, out,
      {{{weight_name, "codes"}, b.codes}, {{weight_name, "scales"}, b.scales}, {{"bias"}, bias}});
  check_max_sms(options.max_sms);
  return {.a = {},
          .b = b,
          .out = out,
          .bias = bias,
          .batch_invariant = options.batch_invariant,
          .max_sms = options.max_sms};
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

void run_plan(const MatmulProblem& problem, const plan::MatmulPlan& plan, const Context& context) {
  if (is_empty(problem.out)) return;
  switch (plan.backend) {
    case Backend::reference: reference::matmul(problem); break;
    case Backend::sm80: gpu::matmul_sm80(problem, plan, context); break;
    case Backend::sm90: gpu::matmul_sm90(problem, plan, context); break;
  }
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

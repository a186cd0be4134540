#include "ops/matmul.hpp"

#include <variant>
#include <vector>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "numeric/int8.hpp"
#include "ops/groups.hpp"
#include "ops/target.hpp"
#include "reference/reference.hpp"

namespace octavo {
namespace ops {
namespace {

void check_token_type(DType type, const Weights& b) {
  const format::Description& description = format::description_of(b.format);
  if (type != description.byte_tokens) {
    refuse({"a", "codes"}, "expected ", name_of(description.byte_tokens), " for ", description.name,
           " weights, got ", name_of(type));
  }
}

bool allows_exact_sums(const Weights& b) {
  return b.block.cols >= b.cols && b.cols <= int8::kMaxCols;
}

/// A dense problem for each group. Reading the groups checks them.
std::vector<Problem> parts_of(const Problem& problem) {
  if (!problem.b.is_stack) return {problem};
  std::vector<Problem> parts;
  for (const auto& group : read_groups(problem.groups, problem.experts(), problem.m())) {
    parts.push_back(problem.of(group));
  }
  return parts;
}

std::string explain(const Problem& problem, const Context& context) {
  return describe(plan::best_plan(problem, target_of(context)));
}

void run(const Problem& problem, const Context& context) {
  run_plan(problem, plan::best_plan(problem, target_of(context)), context);
}

}  // namespace

Tokens check_tokens(const ConstQuantized& a, const Weights& b) {
  Tokens tokens{check_quantized("a", a)};
  tokens.codes = with_plausible_stride(tokens.codes);
  check_token_type(DType::fp8, b);
  if (a.codes.cols == b.cols && tokens.block.cols != b.block.cols) {
    refuse({"a", "block"}, "expected a width of ", b.block.cols, " like b's, got ",
           tokens.block.cols);
  }
  return tokens;
}

Tokens check_tokens(const ConstInt8Rows& a, const Weights& b) {
  check_int8_rows("a", a);
  check_token_type(DType::int8, b);
  if (!allows_exact_sums(b)) {
    refuse({"b"}, "expected one scale along K and K under 131072 for INT8 inputs, got blocks of ",
           b.block.cols, " in ", b.cols);
  }
  if (is_given(b.zeros) && !is_given(a.sums) && a.codes.rows > 0) {
    refuse({"a", "sums"}, "expected each row's sum, which per-channel weights need, got none");
  }
  // With no K, such weights have no scale to finish a sum with. No floats give the same result.
  if (b.scales.cols == 0)
    return {{{nullptr, DType::bf16, a.codes.rows, a.codes.cols}, {}, b.block}};
  return {{with_plausible_stride(a.codes), a.scales, {1, b.block.cols}}, a.sums};
}

Tokens check_tokens(const ConstMatrix& x, const Weights& b) {
  check_floats({"x"}, x);
  return {{with_plausible_stride(x), {}, {1, b.block.cols}}};
}

Problem check_problem(std::string_view a_name, const Tokens& a, std::string_view b_name,
                      const Weights& b, const Matrix& out, const MatmulOptions& options) {
  check_depth(b_name, b, a.codes.cols);
  const ConstMatrix bias = options.bias.value_or(ConstMatrix{});
  if (options.bias) {
    check_floats({"bias"}, bias);
    check_shape({"bias"}, bias, 1, b.rows);
  }
  check_floats({"out"}, out);
  check_shape({"out"}, out, a.codes.rows, b.rows);
  check_writable({"out"}, out,
                 {{{"bias"}, bias},
                  {{a_name, size_of(a.codes.dtype) == 1 ? "codes" : ""}, a.codes},
                  {{a_name, "scales"}, a.scales},
                  {{a_name, "sums"}, a.sums}});
  check_apart({{"out"}, out}, b_name, b);
  check_max_sms(options.max_sms);
  return {.a = a,
          .b = b,
          .out = out,
          .bias = bias,
          .batch_invariant = options.batch_invariant,
          .max_sms = options.max_sms,
          .constant_weights = options.constant_weights};
}

Problem with_addend(Problem problem, const ConstMatrix& c) {
  const Matrix& out = problem.out;
  check_floats({"c"}, c);
  check_shape({"c"}, c, out.rows, out.cols);
  const bool is_out = c.data == out.data && size_of(c.dtype) == size_of(out.dtype) &&
                      (c.rows == 1 || c.row_stride == out.row_stride) &&
                      (c.cols == 1 || c.col_stride == out.col_stride);
  if (!is_out) check_writable({"out"}, out, {{{"c"}, c}});
  problem.addend = c;
  return problem;
}

std::optional<DType> permitted_type(std::optional<InputFormat> wanted, const Weights& weights) {
  if (wanted && *wanted > InputFormat::int8) {
    refuse({"input_format"}, "expected none, fp8 or int8, got ", static_cast<int>(*wanted));
  }
  const format::Description& description = format::description_of(weights.format);
  const DType type = description.byte_tokens;
  const InputFormat own = type == DType::int8 ? InputFormat::int8 : InputFormat::fp8;
  const InputFormat usual = description.has_records ? InputFormat::none : own;
  if (wanted.value_or(usual) != own || weights.scales.cols == 0) return std::nullopt;
  if (own == InputFormat::int8 && !allows_exact_sums(weights)) return std::nullopt;
  return type;
}

void run_plan(const Problem& problem, const plan::Plan& plan, const Context& context,
              std::byte* workspace) {
  if (is_empty(problem.out) || problem.experts() == 0) return;
  const auto* host = std::get_if<plan::HostLaunch>(&plan.launch);
  if (host == nullptr) {
    gpu::matmul(problem, plan, workspace, context);
  } else if (host->target.backend == Backend::cpu) {
    cpu::matmul(parts_of(problem), {host->target.isa, context});
  } else {
    for (const Problem& part : parts_of(problem)) reference::matmul(part);
  }
}

}  // namespace ops

void matmul(const ConstQuantized& a, const Weight& b, const Matrix& out,
            const MatmulOptions& options, const Context& context) {
  ops::run(ops::check_matmul(a, b, out, options), context);
}

void matmul(const ConstInt8Rows& a, const Weight& b, const Matrix& out,
            const MatmulOptions& options, const Context& context) {
  ops::run(ops::check_matmul(a, b, out, options), context);
}

void matmul(const ConstQuantized& a, const ConstQuantized& b, const Matrix& out,
            const MatmulOptions& options, const Context& context) {
  matmul(a, Weight::fp8(b), out, options, context);
}

void matmul(const ConstInt8Rows& a, const Int4Weight& b, const Matrix& out,
            const MatmulOptions& options, const Context& context) {
  matmul(a, Weight::qserve(b), out, options, context);
}

std::string explain_matmul(const ConstQuantized& a, const ConstQuantized& b, const Matrix& out,
                           const MatmulOptions& options, const Context& context) {
  return ops::explain(ops::check_matmul(a, Weight::fp8(b), out, options), context);
}

std::string explain_matmul(const ConstInt8Rows& a, const Int4Weight& b, const Matrix& out,
                           const MatmulOptions& options, const Context& context) {
  return ops::explain(ops::check_matmul(a, Weight::qserve(b), out, options), context);
}

}  // namespace octavo

#include "octavo/grouped.hpp"

#include <memory>

#include "numeric/view.hpp"
#include "ops/groups.hpp"
#include "ops/matmul.hpp"
#include "ops/target.hpp"

namespace octavo {
namespace {

Tokens check_inputs(const ConstQuantized& a, const Weights& b) {
  const Tokens tokens = ops::check_tokens(a, b);
  ops::check_row_blocks({"a", "block"}, a.block);
  return tokens;
}

Tokens check_inputs(const ConstInt8Rows& a, const Weights& b) { return ops::check_tokens(a, b); }

Tokens check_inputs(const ConstMatrix& a, const Weights& b) {
  ops::check_floats({"a"}, a);
  return ops::check_tokens(a, b);
}

/// The result has no groups or output yet.
Problem check_operands(const auto& a, const Weight& b, const GroupedOptions& options) {
  ops::check_max_sms(options.max_sms);
  const Weights weights = ops::check_stack("b", b);
  const Tokens tokens = check_inputs(a, weights);
  ops::check_depth("b", weights, tokens.codes.cols);
  return {.a = tokens,
          .b = weights,
          .out = {},
          .bias = {},
          .batch_invariant = options.batch_invariant,
          .max_sms = options.max_sms};
}

/// The groups have been checked.
std::int64_t check_scale_gap(const Problem& problem, std::int64_t scale_stride) {
  if (problem.groups.layout != Groups::Layout::masked || problem.a.codes.dtype != DType::fp8) {
    ops::refuse({"scale_stride"}, "expected none, as it is for FP8 rows in masked groups");
  }
  if (problem.experts() < 2) return 0;
  return scale_stride - problem.m() / problem.experts() * problem.a.scales.row_stride;
}

/// A matrix that covers the rows' scales.
ConstMatrix all_scales(const Problem& problem) {
  const Tokens& a = problem.a;
  if (a.scale_gap == 0) return a.scales;
  const ConstMatrix first = slice_rows(a.scales, 0, problem.m() / problem.experts());
  return ops::span_of(first, problem.experts(), first.rows * first.row_stride + a.scale_gap);
}

void check_apart(const ops::NamedMatrix& written, const Problem& problem) {
  ops::check_writable(
      written.name, written.matrix,
      {{{"a", problem.operands().has_quantized_tokens() ? "codes" : ""}, problem.a.codes},
       {{"a", "scales"}, all_scales(problem)},
       {{"a", "sums"}, problem.a.sums},
       {ops::values_name(problem.groups), problem.groups.values},
       {{"starts"}, problem.groups.starts}});
  ops::check_apart(written, "b", problem.b);
}

Problem check_grouped(const auto& a, const Weight& b, const Groups& groups, const Matrix& out,
                      const GroupedOptions& options) {
  Problem problem = check_operands(a, b, options);
  ops::check_groups(groups, problem.experts(), problem.m());
  ops::check_floats({"out"}, out);
  ops::check_shape({"out"}, out, problem.m(), problem.n());
  problem.out = out;
  problem.groups = groups;
  if (options.scale_stride) problem.a.scale_gap = check_scale_gap(problem, *options.scale_stride);
  check_apart({{"out"}, out}, problem);
  return problem;
}

/// With room to align it.
std::size_t workspace_bytes(const plan::Plan& plan) {
  return plan.workspace_bytes() > 0 ? plan.workspace_bytes() + plan::kWorkspaceAlignment : 0;
}

plan::Plan plan_for(const Problem& problem, const Context& context) {
  return plan::best_plan(problem, ops::target_of(context));
}

void run(const Problem& problem, std::span<std::byte> workspace, const Context& context) {
  const plan::Plan plan = plan_for(problem, context);
  ops::check_workspace(workspace, workspace_bytes(plan), {{{"out"}, problem.out}});
  check_apart(ops::as_named(workspace.first(workspace_bytes(plan))), problem);
  // Work on the CPU starts by reading the groups, which checks them.
  if (context.kind != DeviceKind::cpu || is_empty(problem.out) || problem.experts() == 0) {
    ops::check_group_values(problem.groups, problem.experts(), problem.m(), context);
  }
  void* aligned = workspace.data();
  std::size_t space = workspace.size();
  std::align(plan::kWorkspaceAlignment, plan.workspace_bytes(), aligned, space);
  ops::run_plan(problem, plan, context, static_cast<std::byte*>(aligned));
}

}  // namespace

std::size_t grouped_matmul_workspace_bytes(const ConstMatrix& a, const Weight& b,
                                           const GroupedOptions& options, const Context& context) {
  return workspace_bytes(plan_for(check_operands(a, b, options), context));
}

std::size_t grouped_matmul_workspace_bytes(const ConstQuantized& a, const Weight& b,
                                           const GroupedOptions& options, const Context& context) {
  return workspace_bytes(plan_for(check_operands(a, b, options), context));
}

std::size_t grouped_matmul_workspace_bytes(const ConstInt8Rows& a, const Weight& b,
                                           const GroupedOptions& options, const Context& context) {
  return workspace_bytes(plan_for(check_operands(a, b, options), context));
}

std::size_t grouped_matmul_workspace_bytes(const ConstQuantized& a, const Experts& b,
                                           const GroupedOptions& options, const Context& context) {
  return workspace_bytes(plan_for(check_operands(a, ops::weight_of(b), options), context));
}

void grouped_matmul(const ConstMatrix& a, const Weight& b, const Groups& groups, const Matrix& out,
                    std::span<std::byte> workspace, const GroupedOptions& options,
                    const Context& context) {
  run(check_grouped(a, b, groups, out, options), workspace, context);
}

void grouped_matmul(const ConstQuantized& a, const Weight& b, const Groups& groups,
                    const Matrix& out, std::span<std::byte> workspace,
                    const GroupedOptions& options, const Context& context) {
  run(check_grouped(a, b, groups, out, options), workspace, context);
}

void grouped_matmul(const ConstInt8Rows& a, const Weight& b, const Groups& groups,
                    const Matrix& out, std::span<std::byte> workspace,
                    const GroupedOptions& options, const Context& context) {
  run(check_grouped(a, b, groups, out, options), workspace, context);
}

void grouped_matmul(const ConstQuantized& a, const Experts& b, const Groups& groups,
                    const Matrix& out, std::span<std::byte> workspace,
                    const GroupedOptions& options, const Context& context) {
  run(check_grouped(a, ops::weight_of(b), groups, out, options), workspace, context);
}

std::string explain_grouped_matmul(const ConstMatrix& a, const Weight& b, const Groups& groups,
                                   const Matrix& out, const GroupedOptions& options,
                                   const Context& context) {
  return describe(plan_for(check_grouped(a, b, groups, out, options), context));
}

std::string explain_grouped_matmul(const ConstQuantized& a, const Weight& b, const Groups& groups,
                                   const Matrix& out, const GroupedOptions& options,
                                   const Context& context) {
  return describe(plan_for(check_grouped(a, b, groups, out, options), context));
}

std::string explain_grouped_matmul(const ConstInt8Rows& a, const Weight& b, const Groups& groups,
                                   const Matrix& out, const GroupedOptions& options,
                                   const Context& context) {
  return describe(plan_for(check_grouped(a, b, groups, out, options), context));
}

std::string explain_grouped_matmul(const ConstQuantized& a, const Experts& b, const Groups& groups,
                                   const Matrix& out, const GroupedOptions& options,
                                   const Context& context) {
  return describe(plan_for(check_grouped(a, ops::weight_of(b), groups, out, options), context));
}

}  // namespace octavo

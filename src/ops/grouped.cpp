#include "octavo/grouped.hpp"

#include <memory>

#include "numeric/view.hpp"
#include "ops/groups.hpp"
#include "ops/matmul.hpp"
#include "ops/target.hpp"

namespace octavo {
namespace {

/// The result has no groups or output yet.
Problem check_operands(const ConstQuantized& a, const Experts& b, const GroupedOptions& options) {
  const Weights weights = ops::check_stack("b", ops::weight_of(b));
  ops::check_max_sms(options.max_sms);
  const Tokens tokens = ops::check_tokens(a, weights);
  ops::check_row_blocks({"a", "block"}, a.block);
  ops::check_depth("b", weights, a.codes.cols);
  return {.a = tokens,
          .b = weights,
          .out = {},
          .bias = {},
          .batch_invariant = options.batch_invariant,
          .max_sms = options.max_sms};
}

void check_apart(const ops::NamedMatrix& written, const Problem& problem) {
  ops::check_writable(written.name, written.matrix,
                      {{{"a", "codes"}, problem.a.codes},
                       {{"a", "scales"}, problem.a.scales},
                       {ops::values_name(problem.groups), problem.groups.values},
                       {{"starts"}, problem.groups.starts}});
  ops::check_apart(written, "b", problem.b);
}

Problem check_grouped(const ConstQuantized& a, const Experts& b, const Groups& groups,
                      const Matrix& out, const GroupedOptions& options) {
  Problem problem = check_operands(a, b, options);
  ops::check_groups(groups, b.count, a.codes.rows);
  ops::check_floats({"out"}, out);
  ops::check_shape({"out"}, out, problem.m(), problem.n());
  problem.out = out;
  problem.groups = groups;
  check_apart({{"out"}, out}, problem);
  return problem;
}

/// With room to align it.
std::size_t workspace_bytes(const plan::Plan& plan) {
  return plan.workspace_bytes() > 0 ? plan.workspace_bytes() + plan::kWorkspaceAlignment : 0;
}

}  // namespace

std::size_t grouped_matmul_workspace_bytes(const ConstQuantized& a, const Experts& b,
                                           const GroupedOptions& options, const Context& context) {
  return workspace_bytes(plan::best_plan(check_operands(a, b, options), ops::target_of(context)));
}

void grouped_matmul(const ConstQuantized& a, const Experts& b, const Groups& groups,
                    const Matrix& out, std::span<std::byte> workspace,
                    const GroupedOptions& options, const Context& context) {
  const Problem problem = check_grouped(a, b, groups, out, options);
  const plan::Plan plan = plan::best_plan(problem, ops::target_of(context));
  ops::check_workspace(workspace, workspace_bytes(plan), {{{"out"}, out}});
  check_apart(ops::as_named(workspace.first(workspace_bytes(plan))), problem);
  // Work on the CPU starts by reading the groups, which checks them.
  if (context.kind != DeviceKind::cpu || is_empty(out) || b.count == 0) {
    ops::check_group_values(groups, b.count, a.codes.rows, context);
  }
  void* aligned = workspace.data();
  std::size_t space = workspace.size();
  std::align(plan::kWorkspaceAlignment, plan.workspace_bytes(), aligned, space);
  ops::run_plan(problem, plan, context, static_cast<std::byte*>(aligned));
}

std::string explain_grouped_matmul(const ConstQuantized& a, const Experts& b, const Groups& groups,
                                   const Matrix& out, const GroupedOptions& options,
                                   const Context& context) {
  return describe(
      plan::best_plan(check_grouped(a, b, groups, out, options), ops::target_of(context)));
}

}  // namespace octavo

#include "ops/grouped.hpp"

#include <memory>
#include <vector>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "numeric/view.hpp"
#include "ops/groups.hpp"
#include "ops/matmul.hpp"
#include "ops/target.hpp"
#include "reference/reference.hpp"

namespace octavo {
namespace ops {
namespace {

bool has_work(const GroupedProblem& problem) {
  return !is_empty(problem.all.out) && problem.experts > 0;
}

std::vector<MatmulProblem> parts_of(const GroupedProblem& problem) {
  std::vector<MatmulProblem> parts;
  for (const auto& group : read_groups(problem.groups, problem.experts, problem.all.m())) {
    parts.push_back(problem.of(group));
  }
  return parts;
}

}  // namespace

GroupedProblem check_experts(std::string_view name, const Experts& experts,
                             const GroupedOptions& options) {
  if (experts.count < 0 || experts.count > plan::kMaxExperts) {
    refuse({name}, "expected at most ", plan::kMaxExperts, " experts, got ", experts.count);
  }
  ConstQuantized first = experts.first;
  if (experts.count == 0) {  // There is a shape to check, but no data, and none will be read.
    static constexpr float kStandIn = 0;
    first.codes.data = first.scales.data = &kStandIn;
  }
  check_max_sms(options.max_sms);
  return {.all = {.a = {},
                  .b = check_operand(name, first),
                  .out = {},
                  .bias = {},
                  .batch_invariant = options.batch_invariant,
                  .max_sms = options.max_sms},
          .experts = static_cast<int>(experts.count),
          .code_stride = experts.code_stride,
          .scale_stride = experts.scale_stride,
          .groups = {}};
}

NamedMatrix codes_of(std::string_view name, const Experts& experts) {
  return {{name, "codes"}, span_of(experts.first.codes, experts.count, experts.code_stride)};
}

NamedMatrix scales_of(std::string_view name, const Experts& experts) {
  return {{name, "scales"}, span_of(experts.first.scales, experts.count, experts.scale_stride)};
}

void run_plan(const GroupedProblem& problem, const plan::GroupedPlan& plan, std::byte* workspace,
              const Context& context) {
  if (!has_work(problem)) return;
  if (plan.detour != nullptr) {
    gpu::grouped_matmul_any_layout(problem, plan, context);
    return;
  }
  switch (plan.backend) {
    case Backend::reference:
      for (const MatmulProblem& part : parts_of(problem)) reference::matmul(part);
      break;
    case Backend::cpu: cpu::matmul(parts_of(problem), {plan.isa, context}); break;
    case Backend::sm80: gpu::grouped_matmul_sm80(problem, plan, context); break;
    case Backend::sm90: gpu::grouped_matmul_sm90(problem, plan, workspace, context); break;
  }
}

}  // namespace ops

namespace {

GroupedProblem check_operands(const ConstQuantized& a, const Experts& b,
                              const GroupedOptions& options) {
  GroupedProblem problem = ops::check_experts("b", b, options);
  problem.all.a = ops::check_operand("a", a);
  ops::check_row_blocks({"a", "block"}, a.block);
  ops::check_depth("b", problem.all.n(), problem.all.b.codes.cols, a.codes.cols);
  ops::check_equal_widths(problem.all.a, problem.all.b);
  return problem;
}

GroupedProblem check_grouped(const ConstQuantized& a, const Experts& b, const Groups& groups,
                             const Matrix& out, const GroupedOptions& options) {
  GroupedProblem problem = check_operands(a, b, options);
  ops::check_groups(groups, b.count, a.codes.rows);
  ops::check_floats({"out"}, out);
  ops::check_shape({"out"}, out, problem.all.m(), problem.all.n());
  ops::check_writable({"out"}, out,
                      {{{"a", "codes"}, a.codes},
                       {{"a", "scales"}, a.scales},
                       ops::codes_of("b", b),
                       ops::scales_of("b", b),
                       {ops::values_name(groups), groups.values},
                       {{"starts"}, groups.starts}});
  problem.all.out = out;
  problem.groups = groups;
  return problem;
}

/// With room to align it.
std::size_t workspace_bytes(const plan::GroupedPlan& plan) {
  return plan.workspace_bytes() > 0 ? plan.workspace_bytes() + plan::kCounterBytes : 0;
}

}  // namespace

std::size_t grouped_matmul_workspace_bytes(const ConstQuantized& a, const Experts& b,
                                           const GroupedOptions& options, const Context& context) {
  return workspace_bytes(
      plan::plan_grouped(check_operands(a, b, options), ops::target_of(context)));
}

void grouped_matmul(const ConstQuantized& a, const Experts& b, const Groups& groups,
                    const Matrix& out, std::span<std::byte> workspace,
                    const GroupedOptions& options, const Context& context) {
  const GroupedProblem problem = check_grouped(a, b, groups, out, options);
  const plan::GroupedPlan plan = plan::plan_grouped(problem, ops::target_of(context));
  ops::check_workspace(workspace, workspace_bytes(plan),
                       {{{"a", "codes"}, a.codes},
                        {{"a", "scales"}, a.scales},
                        ops::codes_of("b", b),
                        ops::scales_of("b", b),
                        {ops::values_name(groups), groups.values},
                        {{"starts"}, groups.starts},
                        {{"out"}, out}});
  // Work on the CPU starts by reading the groups, which checks them.
  if (context.kind != DeviceKind::cpu || !ops::has_work(problem)) {
    ops::check_group_values(groups, b.count, a.codes.rows, context);
  }
  void* aligned = workspace.data();
  std::size_t space = workspace.size();
  std::align(plan::kCounterBytes, plan.workspace_bytes(), aligned, space);
  ops::run_plan(problem, plan, static_cast<std::byte*>(aligned), context);
}

std::string explain_grouped_matmul(const ConstQuantized& a, const Experts& b, const Groups& groups,
                                   const Matrix& out, const GroupedOptions& options,
                                   const Context& context) {
  return describe(
      plan::plan_grouped(check_grouped(a, b, groups, out, options), ops::target_of(context)));
}

}  // namespace octavo

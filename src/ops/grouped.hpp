// The steps of a grouped matmul, for callers inside the library that take them one by one.
#pragma once

#include <cstddef>
#include <string_view>

#include "octavo/grouped.hpp"
#include "ops/validate.hpp"
#include "plan/grouped_plan.hpp"

namespace octavo::ops {

/// Checks the experts and the options. The result has no activations, groups or output yet.
GroupedProblem check_experts(std::string_view name, const Experts& experts,
                             const GroupedOptions& options);

/// All the experts' codes, and all their scales, for overlap checks.
NamedMatrix codes_of(std::string_view name, const Experts& experts);
NamedMatrix scales_of(std::string_view name, const Experts& experts);

/// `workspace` is aligned to `plan::kCounterBytes`.
void run_plan(const GroupedProblem& problem, const plan::GroupedPlan& plan, std::byte* workspace,
              const Context& context);

}  // namespace octavo::ops

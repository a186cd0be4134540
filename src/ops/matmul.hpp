// The steps of a matmul, for callers inside the library that take them one by one.
#pragma once

#include <cstdint>
#include <string_view>

#include "octavo/context.hpp"
#include "octavo/matmul.hpp"
#include "plan/matmul_plan.hpp"
#include "plan/problem.hpp"

namespace octavo::ops {

/// Returns the operand as `MatmulProblem` holds it. The next two take such operands.
ConstQuantized check_operand(std::string_view name, const ConstQuantized& operand);
void check_depth(std::string_view name, const ConstQuantized& weight, std::int64_t k);
void check_equal_widths(const ConstQuantized& a, const ConstQuantized& b);
void check_max_sms(int max_sms);

/// Checks all but the activations, which have `m` rows of `k`. The result's `a` is left empty.
MatmulProblem check_layer(std::int64_t m, std::int64_t k, std::string_view weight_name,
                          const ConstQuantized& weight, const Matrix& out,
                          const MatmulOptions& options);

MatmulProblem check_matmul(const ConstQuantized& a, const ConstQuantized& b, const Matrix& out,
                           const MatmulOptions& options);

/// Runs one of the problem's own plans.
void run_plan(const MatmulProblem& problem, const plan::MatmulPlan& plan, const Context& context);

}  // namespace octavo::ops

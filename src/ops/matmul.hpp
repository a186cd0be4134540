// The steps of a matmul, for callers inside the library that take them one by one.
#pragma once

#include <cstdint>
#include <string_view>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "octavo/context.hpp"
#include "octavo/matmul.hpp"
#include "ops/validate.hpp"
#include "plan/matmul_plan.hpp"
#include "plan/problem.hpp"
#include "reference/reference.hpp"

namespace octavo::ops {

/// A lone row's stride is arbitrary. This gives it a plausible one, so that the row takes the same
/// path as the matrix that it was cut from.
ConstMatrix with_plausible_stride(ConstMatrix codes);

/// Returns the operand as `MatmulProblem` holds it. The next takes such operands.
ConstQuantized check_operand(std::string_view name, const ConstQuantized& operand);
void check_equal_widths(const ConstQuantized& a, const ConstQuantized& b);

/// A weight of `[rows, cols]` suits activations that are `k` wide.
void check_depth(std::string_view name, std::int64_t rows, std::int64_t cols, std::int64_t k);
void check_max_sms(int max_sms);

/// Checks the bias, the cap and the output of an `[m, n]` product. Returns the bias, if any.
ConstMatrix check_result(std::int64_t m, std::int64_t n, const Matrix& out,
                         const MatmulOptions& options);

/// `written` overlaps none of the weight's tensors.
void check_apart(const NamedMatrix& written, std::string_view name, const ConstQuantized& weight);
void check_apart(const NamedMatrix& written, std::string_view name, const Int4Weight& weight);

/// Checks all but the activations, which have `m` rows of `k`. The result's `a` is left empty.
MatmulProblem check_layer(std::int64_t m, std::int64_t k, std::string_view weight_name,
                          const ConstQuantized& weight, const Matrix& out,
                          const MatmulOptions& options);
W4A8Problem check_layer(std::int64_t m, std::int64_t k, std::string_view weight_name,
                        const Int4Weight& weight, const Matrix& out, const MatmulOptions& options);

W4A8Problem check_matmul(const ConstInt8Rows& a, const Int4Weight& b, const Matrix& out,
                         const MatmulOptions& options);
MatmulProblem check_matmul(const ConstQuantized& a, const ConstQuantized& b, const Matrix& out,
                           const MatmulOptions& options);

/// Runs one of the problem's own plans.
void run_plan(const auto& problem, const plan::MatmulPlan& plan, const Context& context) {
  if (is_empty(problem.out)) return;
  if (plan.detour != nullptr) {
    gpu::matmul_any_layout(problem, plan, context);
    return;
  }
  switch (plan.backend) {
    case Backend::reference: reference::matmul(problem); break;
    case Backend::cpu: cpu::matmul(problem, {plan.isa, context}); break;
    case Backend::sm80: gpu::matmul_sm80(problem, plan, context); break;
    case Backend::sm90: gpu::matmul_sm90(problem, plan, context); break;
  }
}

}  // namespace octavo::ops

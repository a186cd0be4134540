// The steps of a matmul, for callers inside the library that take them one by one.
#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "octavo/context.hpp"
#include "octavo/matmul.hpp"
#include "ops/validate.hpp"
#include "ops/weight.hpp"
#include "plan/plan.hpp"
#include "plan/problem.hpp"

namespace octavo::ops {

/// Each returns the activations as a `Problem` with these weights holds them.
Tokens check_tokens(const ConstQuantized& a, const Weights& b);
Tokens check_tokens(const ConstInt8Rows& a, const Weights& b);
Tokens check_tokens(const ConstMatrix& x, const Weights& b);

/// Checks the rest of a dense matmul. Errors call the operands by these names.
Problem check_problem(std::string_view a_name, const Tokens& a, std::string_view b_name,
                      const Weights& b, const Matrix& out, const MatmulOptions& options);

Problem check_matmul(const auto& a, const Weight& b, const Matrix& out,
                     const MatmulOptions& options) {
  const Weights weights = check_matrix("b", b);
  return check_problem("a", check_tokens(a, weights), "b", weights, out, options);
}

/// The dense problem with `c` added to its results, as `compat.deep_gemm` offers. It may be `out`.
Problem with_addend(Problem problem, const ConstMatrix& c);

/// The 8-bit type that `wanted` lets inputs take, if any product has it and these weights.
std::optional<DType> permitted_type(std::optional<InputFormat> wanted, const Weights& weights);

/// The one way to a kernel. `plan` is one of the problem's own, and `workspace` is what it asks
/// for.
void run_plan(const Problem& problem, const plan::Plan& plan, const Context& context,
              std::byte* workspace = nullptr);

}  // namespace octavo::ops

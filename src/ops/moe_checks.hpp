// Checks on the arguments of an MoE layer.
#pragma once

#include <cstddef>
#include <span>
#include <variant>

#include "octavo/moe.hpp"
#include "plan/moe_problem.hpp"

namespace octavo::ops {

using MoeInputs = std::variant<ConstMatrix, ConstQuantized>;

/// The whole call as one problem. It has no `out` yet, and no types for its projections' inputs.
MoeProblem check_moe(const MoeInputs& x, const Routing& routing, const Weight& gate_up,
                     const Weight& down, const MoeOptions& options);

/// `out` suits the layer, `workspace` has `bytes`, and neither overlaps what it must not.
void check_written(const MoeProblem& layer, const Matrix& out, std::span<std::byte> workspace,
                   std::size_t bytes);

}  // namespace octavo::ops

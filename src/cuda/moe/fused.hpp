// The fused MoE layer's entry point. It is apart from the others, as few files need its plans.
#pragma once

#include <cstddef>

#include "octavo/context.hpp"
#include "plan/moe/fused.hpp"

namespace octavo::gpu {

void moe(const MoeProblem& problem, const plan::FusedMoe& fused, std::byte* workspace,
         const Context& context);

}  // namespace octavo::gpu

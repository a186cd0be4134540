// The choice among the fused ways to run an MoE layer. What neither takes is run in steps.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <variant>

#include "plan/moe/streamed.hpp"
#include "plan/moe/tiled.hpp"

namespace octavo::plan {

using FusedMoe = std::variant<streamed::Launch, tiled::Launch>;

/// It does not depend on the problem's `out`.
inline std::optional<FusedMoe> fused_moe_for(const MoeProblem& problem, const Target& target) {
  if (const auto launch = streamed::launch_for(problem, target)) return *launch;
  if (const auto launch = tiled::launch_for(problem, target)) return *launch;
  return std::nullopt;
}

inline std::size_t workspace_bytes(const FusedMoe& fused, const MoeProblem& problem) {
  return std::visit([&](const auto& launch) { return launch.place(problem, nullptr).bytes; },
                    fused);
}

inline std::string describe(const FusedMoe& fused) {
  return std::visit([](const auto& launch) { return describe(launch); }, fused);
}

}  // namespace octavo::plan

// The choice among the fused ways to run an MoE layer. What neither takes is run in steps.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "plan/moe/streamed.hpp"
#include "plan/moe/tiled.hpp"

namespace octavo::plan {

using FusedMoe = std::variant<streamed::Launch, tiled::Launch>;

/// The streamed kernel starts sooner, but the tiled one then reads faster. It catches up earlier if
/// the tokens are quantised, which the streamed kernel does again for every strip, or if the
/// experts are large.
inline bool repays_tiling(const MoeProblem& problem) {
  constexpr std::int64_t kMostStreamedBytes = 400'000'000;
  const auto bytes_of = [](const Projection& each) {
    return each.weights.codes.rows * each.weights.codes.cols;
  };
  const std::int64_t most_bytes = std::min(problem.rows(), problem.choices.experts) *
                                  (bytes_of(problem.gate_up) + bytes_of(problem.down));
  const int most_tokens = problem.must_quantize ? 8 : 16;
  return (problem.tokens() > most_tokens && problem.rows() > 8 * most_tokens) ||
         (problem.rows() >= 64 && most_bytes > kMostStreamedBytes);
}

/// It does not depend on the problem's `out`.
inline std::optional<FusedMoe> fused_moe_for(const MoeProblem& problem, const Target& target) {
  const auto streaming = streamed::launch_for(problem, target);
  if (streaming && !repays_tiling(problem)) return *streaming;
  if (const auto tiling = tiled::launch_for(problem, target)) return *tiling;
  return streaming;
}

inline std::size_t workspace_bytes(const FusedMoe& fused, const MoeProblem& problem) {
  return std::visit([&](const auto& launch) { return launch.place(problem, nullptr).bytes; },
                    fused);
}

inline std::string describe(const FusedMoe& fused) {
  return std::visit([](const auto& launch) { return describe(launch); }, fused);
}

}  // namespace octavo::plan

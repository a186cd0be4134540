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

/// The streamed kernel shares out down in whole strips. With under two for each block, many may
/// stand idle for half its time. Large experts then lose more than the tiled kernel takes to start.
inline bool streams_unevenly(const MoeProblem& problem, int blocks) {
  constexpr int kLeastRows = 64;  // With fewer, the tiled kernel may have too few jobs.
  constexpr std::int64_t kLeastBytes = 128 << 20;
  const ConstMatrix& down = problem.down.weights.codes;
  const int strips = problem.hidden() / streamed::kStripRows;
  return problem.rows() >= kLeastRows && 4 * strips < 3 * round_up(strips, blocks) &&
         std::min(problem.rows(), problem.choices.experts) * down.rows * down.cols > kLeastBytes;
}

/// The streamed kernel starts sooner, but the tiled one then reads faster. It catches up earlier if
/// the tokens are quantised, which the streamed kernel does again for every strip.
inline bool repays_tiling(const MoeProblem& problem, const streamed::Launch& streaming) {
  const int most_tokens = problem.must_quantize ? 8 : 16;
  return (problem.tokens() > most_tokens && problem.rows() > 8 * most_tokens) ||
         streams_unevenly(problem, streaming.blocks);
}

/// It does not depend on the problem's `out`.
inline std::optional<FusedMoe> fused_moe_for(const MoeProblem& problem, const Target& target) {
  const auto streaming = streamed::launch_for(problem, target);
  if (streaming && !repays_tiling(problem, *streaming)) return *streaming;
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

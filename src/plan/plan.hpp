// Planning: a pure function from a problem and a target to a launch.
//
// Each architecture's folder offers launches, with the time that each should take. The planner
// knows nothing else of them, and takes the quickest.
#pragma once

#include <cstddef>
#include <limits>
#include <string>
#include <variant>
#include <vector>

#include "plan/problem.hpp"
#include "plan/request.hpp"
#include "plan/sm80/launch.hpp"
#include "plan/sm90/launch.hpp"

namespace octavo::plan {

/// The CPU and the reference have one way to do each thing.
struct HostLaunch {
  Target target;
  format::Operands operands;
  float microseconds = 0;
};

/// The GPU kernel that takes whatever no tuned one can.
struct SlowLaunch {
  static constexpr int kTileSide = 64;

  const char* reason = nullptr;
  format::Operands operands;
  int blocks = 0;
  float microseconds = std::numeric_limits<float>::infinity();
};

struct Plan {
  std::variant<HostLaunch, SlowLaunch, sm80::Launch, sm90::Launch> launch;
  /// Whether to start while the preceding kernel ends. Not under a cap on SMs: blocks that wait
  /// for their turn would hold the SMs that the cap keeps free.
  bool overlaps = true;

  /// What the cost model expects, with the quantiser's time if the tokens await one.
  float microseconds() const;
  /// Whether the kernel quantises the tokens' source itself.
  bool quantizes() const;
  /// It depends on neither the groups nor the output, and is aligned to `kWorkspaceAlignment`.
  std::size_t workspace_bytes() const;
};

inline constexpr int kWorkspaceAlignment = 16;

Plan best_plan(const Request& request);
inline Plan best_plan(const Problem& problem, const Target& target) {
  return best_plan(Request::of(problem, target));
}

/// Every plan that the cost model weighs, for tests and tuning. Each gives right results.
std::vector<Plan> all_plans(const Request& request);

std::string describe(const Plan& plan);

}  // namespace octavo::plan

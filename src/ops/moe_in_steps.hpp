// The general way to run an MoE layer, which serves every back end and format.
#pragma once

#include <cstddef>

#include "octavo/context.hpp"
#include "plan/moe_problem.hpp"
#include "plan/target.hpp"

namespace octavo::ops {

/// Dispatch, a grouped matmul, the gate, another grouped matmul, and combine. It also takes a layer
/// with no experts, no choices or no width.
class MoeInSteps {
 public:
  MoeInSteps(const MoeProblem& problem, const Target& target)
      : problem_(problem), target_(target) {}

  /// It does not depend on the problem's `out`.
  std::size_t workspace_bytes() const;

  /// `workspace` is aligned for a `Carver`.
  void run(std::byte* workspace, const Context& context) const;

  /// The time of one projection's matmul, which is all that the type of its inputs changes.
  float microseconds(const Projection& projection) const;

 private:
  MoeProblem problem_;
  Target target_;
};

}  // namespace octavo::ops

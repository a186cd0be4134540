// Planning: a pure function from a problem and a target to a launch.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/kernel_table.hpp"
#include "plan/problem.hpp"
#include "plan/request.hpp"
#include "plan/schedule.hpp"
#include "plan/shared_layout.hpp"
#include "plan/sm80/kernel_table.hpp"

namespace octavo::plan {

inline constexpr int kMaxSplit = 8;  ///< The largest cluster that every sm90 device can launch.

/// The free choices in an sm90 launch.
struct Choice {
  int kernel = 0;  ///< An index into `kKernels`.
  int split = 1;
  Multicast multicast = Multicast::none;
  int stages = 0;
  int k_blocks = 0;  ///< Not a choice, but the layout depends on it.

  const KernelShape& shape() const { return kKernels.at(kernel); }
  int cluster() const { return multicast == Multicast::none ? split : 2; }
  SharedLayout layout() const { return shared_layout(shape(), k_blocks, stages, split); }
};

struct MatmulPlan : Route {
  Choice choice{};  ///< For sm90.
  sm80::Choice sm80{};
  sm80::Tail tail{};
};

/// The plan that the cost model expects to be fastest.
MatmulPlan best_plan(const Request& request);

MatmulPlan best_plan(const auto& problem, const Target& target) {
  return best_plan(Request::of(problem, target));
}

/// Every plan that the cost model weighs, for tests and tuning. Each gives right results.
std::vector<MatmulPlan> all_plans(const Request& request);

std::vector<MatmulPlan> all_plans(const auto& problem, const Target& target) {
  return all_plans(Request::of(problem, target));
}

/// Whether the plan's kernel can quantise `x` itself: in FP8, to blocks of `kBlockK`.
bool can_quantize(const MatmulPlan& plan, const ConstMatrix& x);

/// The SMs that clusters of `split` blocks can fill, at a block each.
int reachable_sms(const Request& request, int split);

std::string describe(const KernelShape& shape);
std::string describe(const MatmulPlan& plan);

}  // namespace octavo::plan

// Planning a grouped matmul. The host never sees the counts, so it chooses only the kernel and the
// grid. Each tile's shape, and whether to split K, are chosen on the device.
#pragma once

#include <cstddef>
#include <string>

#include "plan/grouped_schedule.hpp"
#include "plan/kernel_table.hpp"
#include "plan/problem.hpp"
#include "plan/request.hpp"
#include "plan/shared_layout.hpp"
#include "plan/sm80/kernel_table.hpp"

namespace octavo::plan {

inline constexpr int kCounterBytes = 16;

struct GroupedPlan : Route {
  sm80::Choice sm80{};

  // For sm90:
  int kernel = 0;  ///< An index into `kGroupedKernels`.
  int sharers = 1;
  int stages = 0;
  int max_split = 1;
  int k_blocks = 0;  ///< Of all of K. A block that takes a part takes no other, and no more slots.

  const KernelShape& shape() const { return kGroupedKernels.at(kernel); }
  SharedLayout layout() const {
    return shared_layout(shape(), k_blocks, stages, 1, kTileQueueBytes);
  }

  /// The workspace holds the counter that deals out tiles, then one for each consumer warp's split
  /// sums, then those sums.
  std::size_t counter_bytes() const;
  std::size_t workspace_bytes() const;
};

/// The workspace depends on neither the groups nor the output.
GroupedPlan plan_grouped(const GroupedProblem& problem, const Target& target);

GroupedSchedule schedule_of(const GroupedProblem& problem, const GroupedPlan& plan);

std::string describe(const GroupedPlan& plan);

}  // namespace octavo::plan

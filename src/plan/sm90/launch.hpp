// The ways to launch an sm90 kernel.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

#include "plan/grouped_schedule.hpp"
#include "plan/request.hpp"
#include "plan/schedule.hpp"
#include "plan/sm90/kernel_table.hpp"
#include "plan/sm90/shared_layout.hpp"

namespace octavo::plan::sm90 {

inline constexpr int kCounterBytes = 16;

struct Launch {
  int kernel = 0;  ///< An index into `kKernels`.
  TileGrid grid;
  records::Layout records;
  bool repeats_slot = false;  ///< No scale changes along K, so one slot of ones serves throughout.
  int split = 1;  ///< The blocks that share a tile's K range. In grouped work, the most that may.
  Multicast multicast = Multicast::none;
  int stages = 0;
  int blocks = 0;
  int least_bytes = 0;  ///< Of shared memory, where taking more keeps further blocks off an SM.
  float microseconds = 0;

  const KernelShape& shape() const { return kKernels.at(kernel); }
  bool quantizes() const { return shape().quantizes; }
  int sharers() const { return multicast == Multicast::none ? 1 : 2; }
  int cluster() const { return shape().splits() ? split : sharers(); }

  SharedLayout layout() const {
    const int slots = repeats_slot ? 1 : slot_count(shape(), stages, grid.k_blocks);
    SharedLayout layout = shared_layout(shape(), stages, slots, split, records);
    layout.bytes = std::max(layout.bytes, least_bytes);
    return layout;
  }

  /// Only grouped work has a workspace. It holds the counter that deals out tiles, then one for
  /// each consumer warp's split sums, then those sums.
  std::size_t counter_bytes() const;
  std::size_t workspace_bytes() const;

  GroupedSchedule schedule(const GroupTable& groups) const {
    return {groups, grid, sharers(), split};
  }
};

/// None, if no kernel multiplies the request's operands in its blocks.
std::vector<Launch> launches_for(const Request& request);

/// The SMs that clusters of this size can fill, at a block each.
int reachable_sms(const Request& request, int cluster);

std::string describe(const Launch& launch);

}  // namespace octavo::plan::sm90

// The ways to launch the sm80 kernels.
#pragma once

#include <string>
#include <vector>

#include "plan/request.hpp"
#include "plan/schedule.hpp"
#include "plan/sm80/kernel_table.hpp"

namespace octavo::plan::sm80 {

struct Launch {
  Choice choice;
  int blocks = 0;
  Tail tail{};
  float microseconds = 0;
};

/// For a request with no obstacle. Each gives right results. There are none for some operands.
std::vector<Launch> launches_for(const Request& request);

/// For the channels from `first_channel` up to `n`.
TileGrid grid_of(const Choice& choice, int m, int n, int k, int first_channel = 0);

/// The blocks that one SM holds at once.
int resident_blocks(const Request& request, const Choice& choice);

std::string describe(const Launch& launch);

}  // namespace octavo::plan::sm80

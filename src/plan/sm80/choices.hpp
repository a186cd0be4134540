// The ways to launch an sm80 kernel, and the choice among them.
#pragma once

#include <string>
#include <vector>

#include "plan/request.hpp"
#include "plan/schedule.hpp"
#include "plan/sm80/kernel_table.hpp"

namespace octavo::plan::sm80 {

/// For a request with no obstacle. Each gives right results.
std::vector<Choice> all_choices(const Request& request);

/// The one that should be fastest.
Choice best_choice(const Request& request);

TileGrid grid_of(const Choice& choice, int m, int n, int k);

/// The blocks that one SM holds at once.
int resident_blocks(const Request& request, const Choice& choice);

std::string describe(const Choice& choice, int blocks);

}  // namespace octavo::plan::sm80

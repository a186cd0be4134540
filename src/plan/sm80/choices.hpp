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

/// A dense matmul's launches.
struct Launches {
  Choice main;
  Tail tail;
};

std::vector<Launches> all_launches(const Request& request);
Launches best_launches(const Request& request);

/// For the channels from `first_channel` up to `n`.
TileGrid grid_of(const Choice& choice, int m, int n, int k, int first_channel = 0);

/// The blocks of a dense launch for so many channels.
int blocks_for(const Request& request, const Choice& choice, int channels);

/// The blocks that one SM holds at once.
int resident_blocks(const Request& request, const Choice& choice);

std::string describe(const Choice& choice, int blocks, const Tail& tail = {});

}  // namespace octavo::plan::sm80

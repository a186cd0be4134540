// How long an sm90 launch should take, from the bytes that it moves and the cycles that it needs.
#pragma once

#include "plan/request.hpp"
#include "plan/sm90/launch.hpp"

namespace octavo::plan::sm90 {

/// What no data sheet gives, as tools/fit_cost_model.py found it on an H100. The device at hand
/// gives its own bandwidth, clock and room for clusters.
struct Costs {
  double launch_microseconds = 1.06;     ///< What a kernel adds to a stream, beyond its work.
  double blocking_microseconds = 0.431;  ///< More, if it leaves the next no room to start early.
  double wave_microseconds = 2.55;      ///< To drain an SM of its blocks and fill it with new ones.
  double cluster_microseconds = 0.513;  ///< For a cluster's blocks to start and finish together.
  double schedule_microseconds = 0.104;  ///< For a persistent block to find its first tile.
  double idle_share = 0.102;   ///< Of the SMs' idle time in uneven work, in which memory idles too.
  double reread_share = 0.27;  ///< Of weights that several blocks want, which L2 misses.
  double l2_bytes_per_cycle = 58.1;    ///< Into each SM, when all of them read.
  double peer_bytes_per_cycle = 9.26;  ///< Of sums, from a block to the others in its cluster.
  double instruction_cycles = 2.41;    ///< For each instruction that decodes or promotes.
  double port_share = 0.335;    ///< Of a wgmma's time, in which another warpgroup cannot decode.
  double step_cycles = 213;     ///< A warpgroup's waits, for each step along K.
  double result_cycles = 17.3;  ///< For a warp to finish and store one result in each lane.
};

/// This leaves out any quantiser. Grouped rows are taken to be spread evenly.
double predict_microseconds(const Request& request, const Launch& launch, const Costs& costs = {});

}  // namespace octavo::plan::sm90

// How long a launch should take, from its bytes, its mma.sync and its other instructions.
#pragma once

#include "plan/request.hpp"
#include "plan/sm80/choice.hpp"

namespace octavo::plan::sm80 {

/// Fitted to an H100 that runs an A100's code. The other GPUs' SMs are built alike, and
/// the device at hand gives its own bandwidth, clock and count of SMs. Cycles are a scheduler's.
struct Costs {
  double launch_microseconds = 1.49;
  double warp_microseconds = 0.166;  ///< What each of a block's warps adds to its start and end.
  double trip_microseconds = 0.678;  ///< From a load's start until it lands.
  double memory_efficiency = 0.929;  ///< The share of the rated bandwidth that these loads reach.
  double l2_bytes_per_cycle = 41.8;  ///< Into each SM, while all are reading.
  double mma_cycles = 5.95;  ///< Other instructions add to this time, and do not hide in it.
  double instruction_cycles = 1.06;
  double round_instructions = 91.6;  ///< A warp's loads, barriers and counters for each stage.
  double tile_cycles = 404;          ///< For a warp to find its tile, and its rows in that.
  double store_cycles = 11.4;        ///< For a warp to finish one token's results.
  double stalled_share = 0.839;      ///< Of one warp's time in each wave, which others cannot fill.
  double in_step_share = 0.104;      ///< More of that, for each warp that stalls at the same time.
  double late_cycles = 436;  ///< That a round waits for late loads, with one stage in flight.
  double queued_share = 1;   ///< Of the bytes in flight, which land before the first stage has.
};

/// For one launch, without any quantiser. In grouped work, `request.m` is the rows of each expert.
double predict_microseconds(const Request& request, const Choice& choice, const Costs& costs = {});

}  // namespace octavo::plan::sm80

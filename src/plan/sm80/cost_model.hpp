// How long a launch should take, from its bytes, its mma.sync and its other instructions.
#pragma once

#include "plan/request.hpp"
#include "plan/sm80/choice.hpp"

namespace octavo::plan::sm80 {

/// Estimates for an H100 that runs an A100's code. The other GPUs' SMs are built alike, and
/// the device at hand gives its own bandwidth, clock and count of SMs. Cycles are a scheduler's.
struct Costs {
  double launch_microseconds = 2;
  double trip_microseconds = 0.75;  ///< From a load's start until it lands.
  double memory_efficiency = 0.8;   ///< The share of the rated bandwidth that these loads reach.
  double l2_bytes_per_cycle = 32;   ///< Into each SM, while all are reading.
  double mma_cycles = 6.5;          ///< Other instructions add to this time, and do not hide in it.
  double instruction_cycles = 1.05;
  double round_instructions = 115;  ///< A warp's loads, barriers and counters for each stage.
  double tile_cycles = 725;         ///< For a warp to find its tile, and its rows in that.
  double store_cycles = 16;         ///< For a warp to finish one token's results.
  double stalled_share = 0.5;       ///< Of one warp's time in each wave, which others cannot fill.
  double queued_share = 0.03;  ///< Of the bytes in flight, which land before the first stage has.
};

/// For one launch, without any quantiser. In grouped work, `request.m` is the rows of each expert.
double predict_microseconds(const Request& request, const Choice& choice, const Costs& costs = {});

}  // namespace octavo::plan::sm80

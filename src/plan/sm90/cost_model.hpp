// How long an sm90 launch should take, from the bytes that it moves and the cycles that it needs.
#pragma once

#include "plan/request.hpp"
#include "plan/sm90/launch.hpp"

namespace octavo::plan::sm90 {

/// What no data sheet gives. Fitted to an H100 by tools/fit_cost_model.py, which has their bounds.
struct Constants {
  double launch = 1.8;         ///< Microseconds before the first bytes land, and after the last.
  double memory_share = 0.93;  ///< Of the rated bandwidth, that a long stream gets.
  double l2_bytes = 40;        ///< What L2 can send each SM in a cycle, when all ask.
  double intake_bytes = 64;    ///< What one SM can take in, in a cycle, multicast or not.
  double tensor_share = 0.87;  ///< Of their peak, that the tensor cores reach.
  double issue_cycles = 1.3;   ///< For each instruction that decodes or promotes.
  double step_cycles = 150;    ///< From starting a warpgroup's wgmmas to starting its next.
  double result_cycles = 8;    ///< For a warp to finish and store a result in each lane.
  double summing = 0.5;        ///< Microseconds for a cluster to meet.
  double summing_bytes = 40;   ///< What a block can send to its peers in a cycle.
  double throttle = 0.35;      ///< How much the clock drops when all SMs multiply for long.
  double pairing = 0.3;        ///< Microseconds that a multicast pair loses at its start.
};

float predict_microseconds(const Request& request, const Launch& launch,
                           const Constants& constants = {});

}  // namespace octavo::plan::sm90

// How long an sm90 launch should take. Only the ranking of plans matters.
#pragma once

#include <array>

#include "plan/kernel_table.hpp"
#include "plan/matmul_plan.hpp"

namespace octavo::plan {

/// Times are in microseconds.
struct Calibration {
  struct Kernel {
    float launch;    ///< The first loads and the last stores.
    float tile;      ///< Each further tile's epilogue.
    float stage;     ///< One stage on one SM, with memory no obstacle.
    float crowding;  ///< The share of that which each further resident block adds.
    float summing;   ///< To add up a tile whose K range is split.
  };

  /// What depends on the kind of multicast.
  struct Pairing {
    float launch;    ///< Fixed cost.
    float l2_bytes;  ///< Each microsecond, from L2 to all the SMs.
    float throttle;  ///< How much the clock drops when all SMs multiply for long.
  };

  float memory_bytes;     ///< Each microsecond, for the whole device.
  float rereading;        ///< The share of weights that split-K reads again for more tokens.
  float latency;          ///< Before L2 delivers anything.
  float summing_by_rank;  ///< For each block that shares a K range.
  std::array<Pairing, 3> pairings;  ///< In the order of `Multicast`.
  std::array<Kernel, kKernelCount> kernels;
};

/// Fitted to an H100 by tools/fit_cost_model.cpp.
extern const Calibration kH100Calibration;

float predict_microseconds(const Request& request, const MatmulPlan& plan,
                           const Calibration& calibration = kH100Calibration);

}  // namespace octavo::plan

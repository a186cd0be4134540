// How long an sm90 launch should take. Only the ranking of plans matters.
#pragma once

#include <array>

#include "plan/kernel_table.hpp"
#include "plan/matmul_plan.hpp"

namespace octavo::plan {

/// Times are in microseconds.
struct Calibration {
  struct Kernel {
    float launch;  ///< Fixed cost: start-up, the first loads, the last stores.
    float tile;    ///< Each further tile's epilogue.
    float stage;   ///< One stage on one SM, with memory no obstacle.
  };

  float memory_bytes;       ///< Each microsecond, for the whole device.
  float l2_bytes;           ///< Each microsecond, from L2 to all the SMs.
  float sm_bytes;           ///< Each microsecond, into one SM.
  float latency;            ///< Of a load: a ring must cover it.
  float throttle;           ///< How much the clock drops when all SMs multiply for long.
  float traffic_power;      ///< How much L2 traffic at its limit adds to that.
  float sharing;            ///< What a second resident block adds to a stage's time, as a share.
  float pairing;            ///< Fixed cost of a multicast pair.
  float token_multicast;    ///< The share of a multicast operand's traffic that remains.
  float weight_multicast;   ///< The same for the weights.
  float reduction;          ///< Fixed cost of splitting K.
  float reduction_by_rank;  ///< And for each block of the cluster,
  float reduction_by_size;  ///< and for each fragment of the tile.
  std::array<Kernel, kKernelCount> kernels;
};

/// Fitted to an H100 by tools/fit_cost_model.cpp.
extern const Calibration kH100Calibration;

float predict_microseconds(const Request& request, const MatmulPlan& plan,
                           const Calibration& calibration = kH100Calibration);

}  // namespace octavo::plan

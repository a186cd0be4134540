// What the host hands to the sm80 kernels.
#pragma once

#include <cstdint>

#include "cuda/operands.hpp"
#include "cuda/runtime/launch.hpp"
#include "plan/grouped_schedule.hpp"
#include "plan/schedule.hpp"
#include "plan/sm80/kernel_table.hpp"

namespace octavo::gpu::sm80 {

struct Fp8Inputs {
  ConstMatrix tokens;
  ConstMatrix weights;
  std::int64_t expert_stride;
  Scales scales;
};

template <class Inputs, class Schedule>
struct Params {
  Inputs inputs;
  Destination output;
  plan::sm80::Layout layout;
  Schedule schedule;
};

using Fp8Params = Params<Fp8Inputs, plan::PersistentSchedule>;
using GroupedParams = Params<Fp8Inputs, plan::GroupedSchedule>;
using W4A8Params = Params<Problem, plan::PersistentSchedule>;

/// `kernel` indexes the table, and names one that takes these parameters.
void launch_kernel(int kernel, const Fp8Params& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);
void launch_kernel(int kernel, const GroupedParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);
void launch_kernel(int kernel, const W4A8Params& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);

}  // namespace octavo::gpu::sm80

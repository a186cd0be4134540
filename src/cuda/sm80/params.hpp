// What the host hands to the sm80 kernels.
#pragma once

#include <cstdint>

#include "cuda/operands.hpp"
#include "cuda/runtime/launch.hpp"
#include "plan/grouped_schedule.hpp"
#include "plan/schedule.hpp"
#include "plan/sm80/choice.hpp"

namespace octavo::gpu::sm80 {

struct Inputs {
  ConstMatrix tokens;  ///< As bytes, whatever their type.
  ConstMatrix weights;
  std::int64_t expert_stride;
  Scales scales;
  records::Layout records;  ///< In formats that have any.

  // These have null data where the weights have none.
  ConstMatrix group_scales;
  ConstMatrix group_zeros;
  ConstMatrix zeros;
  ConstMatrix row_sums;
};

/// A variant, which device code can read.
struct Schedule {
  explicit Schedule(const plan::PersistentSchedule& schedule) : dense(schedule) {}
  explicit Schedule(const plan::GroupedSchedule& schedule) : grouped(schedule), is_grouped(true) {}

  union {
    plan::PersistentSchedule dense;
    plan::GroupedSchedule grouped;
  };
  bool is_grouped = false;
};

struct Params {
  Inputs inputs;
  Destination output;
  plan::sm80::Layout layout;
  Schedule schedule;
};

/// `kernel` indexes the table, and names one for these operands. `instances` has the definitions.
template <Format kWeights, DType kTokens>
void launch_kernel(int kernel, const Params& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);

}  // namespace octavo::gpu::sm80

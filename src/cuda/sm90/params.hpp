// What the host hands to the sm90 kernels.
#pragma once

#include <cuda.h>

#include "cuda/runtime/launch.hpp"
#include "numeric/integer.hpp"
#include "octavo/matrix.hpp"
#include "plan/schedule.hpp"
#include "plan/shared_layout.hpp"

namespace octavo::gpu::sm90 {

struct Operand {
  CUtensorMap whole;  ///< Its box is a tile's rows, or half of them for multicast.
  /// Its box is just the rows that the last tile has: TMA is slow to fill rows that do not exist.
  /// The stage keeps stale codes in their place, which reach only results that are never stored.
  CUtensorMap last;
  ConstMatrix scales;
  /// The host works out the edge. ptxas 13.0 fuses a clamp and a comparison with its bound into
  /// one instruction, and kernels that chose a map that way crashed.
  int whole_below;
  int last_start;
  int last_rows;
  bool multicast;  ///< Each block of a pair loads half of a whole tile for both.
  bool read_once;
};

struct Inputs {
  Operand tokens;
  Operand weights;
  int channels;
  Divisor tokens_per_block;
  Divisor channels_per_block;
  Divisor steps_per_scale;  ///< Scaling steps along K that one scale block spans.
  plan::SharedLayout layout;
  int sharers;          ///< 2 if either operand is multicast, and otherwise 1.
  int prefetch_blocks;  ///< How far along K to prefetch weights while the preceding kernel ends.
};

struct Output {
  Matrix matrix;
  ConstMatrix bias;    ///< Null data where there is none.
  bool aligned_quads;  ///< Four channels can be stored at once.
};

struct PersistentParams {
  Inputs inputs;
  CUtensorMap panels;  ///< Set if `stores_panels`.
  Output output;
  plan::PersistentSchedule schedule;
  bool stores_panels;  ///< The output is 16-bit and TMA can write it.
};

struct SplitKParams {
  Inputs inputs;
  Output output;
  plan::SplitKSchedule schedule;
};

/// `kernel` indexes `plan::kKernels`, and must be of the family that takes these parameters.
void launch_kernel(int kernel, const PersistentParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);
void launch_kernel(int kernel, const SplitKParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);

}  // namespace octavo::gpu::sm90

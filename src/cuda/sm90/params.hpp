// What the host hands to the sm90 kernels.
#pragma once

#include <cuda.h>

#include "cuda/operands.hpp"
#include "cuda/runtime/launch.hpp"
#include "numeric/integer.hpp"
#include "octavo/matrix.hpp"
#include "plan/grouped_schedule.hpp"
#include "plan/problem.hpp"
#include "plan/schedule.hpp"
#include "plan/shared_layout.hpp"

namespace octavo::gpu::sm90 {

/// How TMA sees an operand: in lines, of which a stage takes `cols` elements each.
struct Lines {
  int rows;  ///< Tokens or channels in a line.
  int cols;
  int row_bytes;  ///< For each token or channel in a stage.
  bool reads_ahead = false;
};

inline constexpr Lines kByteLines{1, plan::kBlockK, plan::kBlockK};
inline constexpr Lines kStreamedLines{1, plan::kBlockK, plan::kBlockK, true};
/// Packed weights keep 32 channels together. Their elements are 8 bytes, as a box has at most 256.
inline constexpr Lines kPackedLines{32, 256, plan::kBlockK / 2};

struct Operand {
  CUtensorMap whole;  ///< Its box is a tile's rows, or half of them for multicast.
  /// Its box is just the rows that the last tile has: TMA is slow to fill rows that do not exist.
  /// The stage keeps stale codes in their place, which reach only results that are never stored.
  CUtensorMap last;
  /// The host works out the edge. ptxas 13.0 fuses a clamp and a comparison with its bound into
  /// one instruction, and kernels that chose a map that way crashed.
  int whole_below;
  int last_start;
  int last_rows;
  bool multicast;  ///< Each block of a pair loads half of a whole tile for both.
};

struct Ring {
  plan::SharedLayout layout;
  int sharers;  ///< 2 if either operand is multicast, and otherwise 1.
};

struct Inputs {
  Operand tokens;
  Operand weights;
  Ring ring;
  /// How far along K the first tile's weights are drawn while the preceding kernel ends: into the
  /// ring if they are constant, and then into L2.
  int preload_blocks;
  int prefetch_blocks;
  bool weights_read_once;
};

/// Its box is a slot's token scales.
struct TokenScaleMap {
  CUtensorMap map;
  bool is_set;

  OCTAVO_HOST_DEVICE const CUtensorMap* get() const { return is_set ? &map : nullptr; }
};

struct Output : Destination {
  bool aligned_octets;  ///< It is 16-bit, and eight channels can be stored at once.
};

struct PanelOutput : Output {
  bool outgrows_l2;
  CUtensorMap panels;  ///< Set if `aligned_octets`.
};

struct PersistentParams {
  Inputs inputs;
  PanelOutput output;
  TokenScaleMap token_scales;
  Scales scales;
  plan::PersistentSchedule schedule;
  int pause_ns;  ///< Between the courier's stores. With 0 there is no courier.
};

struct SplitKParams {
  Inputs inputs;
  Output output;
  Scales scales;
  plan::SplitKSchedule schedule;
};

struct UnswappedSplitParams {
  Inputs inputs;
  PanelOutput output;
  TokenScaleMap token_scales;
  Scales scales;
  plan::SplitKSchedule schedule;
};

template <class Out, class Schedule>
struct W4A8Params {
  Inputs inputs;
  Out output;  ///< With no bias: that is added along with the scales.
  W4A8Problem problem;
  Schedule schedule;
};

using W4A8PersistentParams = W4A8Params<PanelOutput, plan::PersistentSchedule>;
using W4A8SplitKParams = W4A8Params<Output, plan::SplitKSchedule>;

/// The quantised tokens that `Params` describes are not read.
template <class Params>
struct WithLoneToken : Params {
  ConstMatrix x;
};

using QuantizingParams = WithLoneToken<SplitKParams>;
using W4A8QuantizingParams = WithLoneToken<W4A8SplitKParams>;

/// A box's height is fixed in its map, so there is a map for each of several heights.
inline constexpr int kTokenBoxCount = 8;
OCTAVO_HOST_DEVICE constexpr int token_box_rows(int index) {
  constexpr int kRows[kTokenBoxCount] = {1, 2, 4, 8, 16, 32, 48, 64};
  return kRows[index];
}

struct GroupedParams {
  CUtensorMap token_boxes[kTokenBoxCount];
  Operand weights;
  PanelOutput output;
  TokenScaleMap token_scales;
  Scales scales;
  Ring ring;
  plan::GroupedSchedule schedule;
  void* counters;
  float* split_sums;
};

/// `kernel` indexes the table of those that take these parameters.
void launch_kernel(int kernel, const PersistentParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);
void launch_kernel(int kernel, const SplitKParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);
void launch_kernel(int kernel, const UnswappedSplitParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);
void launch_kernel(int kernel, const QuantizingParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);
void launch_kernel(int kernel, const W4A8PersistentParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);
void launch_kernel(int kernel, const W4A8SplitKParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);
void launch_kernel(int kernel, const W4A8QuantizingParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);
void launch_kernel(int kernel, const GroupedParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream);

}  // namespace octavo::gpu::sm90

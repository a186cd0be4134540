// How an sm90 kernel divides its shared memory. The planner and the kernels both read this.
#pragma once

#include <algorithm>

#include "numeric/integer.hpp"
#include "plan/kernel_table.hpp"
#include "plan/target.hpp"

namespace octavo::plan {

inline constexpr int kSharedBytesPerSm = kH100.shared_bytes;
inline constexpr int kReservedBytesPerBlock = 1024;
inline constexpr int kMaxSharedBytes = kSharedBytesPerSm - kReservedBytesPerBlock;

/// Scales are fetched for this many steps along K at once. A row-major matrix keeps them side by
/// side, so a fetch reads whole 32-byte sectors.
inline constexpr int kScaleStepsPerFetch = 8;

/// A fragment is a warp's 16 x 8 piece of the sums: four floats a lane.
inline constexpr int kFragmentCols = 8;
inline constexpr int kFragmentBytes = kWarpRows * kFragmentCols * 4;

/// A swapped tile's results leave a warp in *turns* of this many tokens,
inline constexpr int kTurnTokens = 16;
/// or a warpgroup in boxes of this many, in a persistent W4A8 kernel.
inline constexpr int kSlabBoxTokens = 64;

inline constexpr int kTileQueueBytes = 912;  ///< For a grouped kernel.

constexpr int stage_bytes(const KernelShape& shape) {
  return (shape.tokens + (shape.is_w4a8() ? shape.channels / 2 : shape.channels)) * kBlockK;
}

/// A slot holds one step's token scales, then its channel scales, padded for 16-byte loads. For
/// W4A8 it holds a byte of scale for each channel, then a byte of zero.
constexpr int scale_slot_floats(const KernelShape& shape) {
  if (shape.is_w4a8()) return 2 * shape.channels / 4;
  return shape.tokens + round_up(shape.channels / shape.channels_per_scale, 4);
}

/// A warp's results leave in 16-bit panels of this width: a TMA swizzle span where one divides the
/// tile. Other widths are odd multiples of 32 bytes, which spread over the banks unswizzled.
constexpr int panel_cols(const KernelShape& shape) {
  if (shape.cols() % 64 == 0) return 64;
  return shape.cols() % 32 == 0 ? 32 : shape.cols();
}

constexpr bool swizzles_panels(const KernelShape& shape) { return shape.cols() % 32 == 0; }

/// A W4A8 panel first holds two floats for each token, and three for each of its warp's channels.
/// In a persistent kernel it has room for all the warp's results.
constexpr int panel_bytes(const KernelShape& shape) {
  if (!shape.is_w4a8()) return kWarpRows * panel_cols(shape) * 2;
  return shape.splits() ? round_up((2 * shape.tokens + 3 * kWarpRows) * 4, kFragmentBytes)
                        : kWarpRows * shape.tokens * 2;
}

constexpr int fragment_count(const KernelShape& shape) {
  return shape.rows() / kWarpRows * (shape.cols() / kFragmentCols);
}

/// The stages come first: they and the panels after them need 1024-byte alignment to swizzle.
struct SharedLayout {
  int stages = 0;
  int scale_slots = 0;
  int panels = 0;           ///< Output panels for each consumer warp (not FP8 split-K).
  int epilogue_offset = 0;  ///< The panels, then the split-K inbox.
  int scales_offset = 0;
  int barriers_offset = 0;  ///< Full and empty for each stage, then the inbox's, and padding.
  int queue_offset = 0;     ///< A grouped kernel's tiles, and what goes with them.
  int bytes = 0;
};

/// The result may exceed `kMaxSharedBytes`, which means that so many stages do not fit.
constexpr SharedLayout shared_layout(const KernelShape& shape, int stages, int split,
                                     int queue_bytes = 0) {
  SharedLayout layout{.stages = stages};
  // An FP8 fetch starts once the stage before its first is free, so it has room beyond the stages.
  const int steps_per_stage = kBlockK / shape.k_per_scale;
  layout.scale_slots = stages * steps_per_stage + (shape.is_w4a8() ? 0 : kScaleStepsPerFetch);
  layout.epilogue_offset = stages * stage_bytes(shape);
  const int scale_bytes = layout.scale_slots * scale_slot_floats(shape) * 4;
  const int barrier_bytes = (2 * stages + 2) * 8;

  int epilogue_bytes = 0;
  if (shape.is_w4a8()) {
    // Each turn's sums go to one block of the cluster, which has a place for every other's.
    const int owned = ceil_div(shape.consumer_warps() * ceil_div(shape.tokens, kTurnTokens), split);
    const int turn_bytes = std::min(shape.tokens, kTurnTokens) / kFragmentCols * kFragmentBytes;
    layout.panels = 1;
    epilogue_bytes = shape.consumer_warps() * panel_bytes(shape) + owned * (split - 1) * turn_bytes;
  } else if (shape.family == Family::persistent) {
    const int spare =
        kMaxSharedBytes - layout.epilogue_offset - scale_bytes - barrier_bytes - queue_bytes;
    const int bytes_per_panel = shape.consumer_warps() * panel_bytes(shape);
    const int whole_tile = shape.slabs() * shape.cols() / panel_cols(shape);
    layout.panels = std::clamp(spare / bytes_per_panel, 1, whole_tile);
    epilogue_bytes = layout.panels * bytes_per_panel;
  } else if (split > 1) {
    epilogue_bytes = round_up(fragment_count(shape), split) * kFragmentBytes;
  }
  layout.scales_offset = layout.epilogue_offset + epilogue_bytes;
  layout.barriers_offset = layout.scales_offset + scale_bytes;
  layout.queue_offset = layout.barriers_offset + barrier_bytes;
  layout.bytes = layout.queue_offset + queue_bytes;
  return layout;
}

}  // namespace octavo::plan

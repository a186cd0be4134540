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

/// One step's, padded for 16-byte loads.
constexpr int channel_scale_count(const KernelShape& shape) {
  return round_up(shape.channels / shape.channels_per_scale, 4);
}

/// Scales are fetched into *slots* of this many steps along K. A row-major matrix keeps a token's
/// side by side, and each row costs L2 a request. So slots are a sector wide where requests are the
/// limit, and otherwise as narrow as TMA allows.
constexpr int steps_per_slot(const KernelShape& shape) {
  if (shape.is_w4a8()) return 1;
  const bool is_fine = shape.channels_per_scale == 1 && !shape.splits();  // And short of room.
  return shape.is_large() || is_fine ? 4 : 8;
}

constexpr int stages_per_slot(const KernelShape& shape) {
  return steps_per_slot(shape) * shape.k_per_scale / kBlockK;
}

/// A slot holds token scales, then channel scales, padded for TMA's swizzle. For W4A8 it holds a
/// byte of scale for each channel, then a byte of zero.
constexpr int slot_bytes(const KernelShape& shape) {
  if (shape.is_w4a8()) return 2 * shape.channels;
  const int bytes = (shape.tokens + channel_scale_count(shape)) * steps_per_slot(shape) * 4;
  return shape.swapped() ? bytes : round_up(bytes, 32 * steps_per_slot(shape));
}

/// The most slots that a run of stages refers to. Each tile starts a slot, so its last may be
/// short.
///
/// A release does not order the consumers' reads before TMA's writes. So where TMA fills slots,
/// they cover one stage more than the ring, by whose release the scales before it have been used.
constexpr int slot_count(const KernelShape& shape, int stages, int k_blocks) {
  const int span = stages_per_slot(shape);
  if (shape.swapped()) return 1 + ceil_div(stages - 1, span);
  if (k_blocks == 0) return 0;
  const int per_tile = ceil_div(k_blocks, span);
  const int last = k_blocks - (per_tile - 1) * span;
  const int rest = stages % k_blocks;
  const int in_rest = rest == 0 ? 0 : 1 + ceil_div(std::max(rest - last, 0), span);
  return 1 + stages / k_blocks * per_tile + in_rest;
}

/// A warp's results leave in 16-bit panels of this width: a TMA swizzle span where one divides the
/// tile. Other widths are odd multiples of 32 bytes, which spread over the banks unswizzled.
constexpr int panel_cols(const KernelShape& shape) {
  if (shape.cols() % 64 == 0) return 64;
  return shape.cols() % 32 == 0 ? 32 : shape.cols();
}

/// What a warp needs to hold all its results.
constexpr int panels_per_tile(const KernelShape& shape) {
  return shape.is_w4a8() ? 1 : shape.slabs() * shape.cols() / panel_cols(shape);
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

/// A warp's sums leave in so many *turns*: of `kTurnTokens` if it is swapped, or else of a panel.
constexpr int turn_count(const KernelShape& shape) {
  return shape.swapped() ? ceil_div(shape.tokens, kTurnTokens) : panels_per_tile(shape);
}

/// Each turn's sums go to one block of the cluster, which has a place for every other's.
constexpr int turn_inbox_bytes(const KernelShape& shape, int split) {
  const int owned = ceil_div(shape.consumer_warps() * turn_count(shape), split);
  const int cols = shape.swapped() ? std::min(shape.tokens, kTurnTokens) : panel_cols(shape);
  return owned * (split - 1) * cols / kFragmentCols * kFragmentBytes;
}

/// The stages come first: they and the panels after them need 1024-byte alignment to swizzle.
struct SharedLayout {
  int stages = 0;
  int panels = 0;  ///< Output panels for each consumer warp, where the kernel has any.
  int panels_offset = 0;
  int inbox_offset = 0;  ///< Where a split cluster's sums meet.
  int scales_offset = 0;
  int barriers_offset = 0;  ///< Full and empty for each stage, then the inbox's, and padding.
  int handover_offset = 0;  ///< Two barriers for each warpgroup that has a courier.
  int queue_offset = 0;     ///< A grouped kernel's tiles, and what goes with them.
  int bytes = 0;
};

/// The result may exceed `kMaxSharedBytes`, which means that so many stages do not fit.
constexpr SharedLayout shared_layout(const KernelShape& shape, int k_blocks, int stages, int split,
                                     int queue_bytes = 0) {
  SharedLayout layout{.stages = stages};
  const int ring_bytes = stages * stage_bytes(shape);
  const int scale_bytes = slot_count(shape, stages, k_blocks) * slot_bytes(shape);
  const int handover_bytes = shape.has_courier() ? 2 * shape.consumers() * 8 : 0;
  const int barrier_bytes = (2 * stages + 2) * 8 + handover_bytes;

  const int bytes_per_panel = shape.consumer_warps() * panel_bytes(shape);
  layout.panels_offset = ring_bytes;
  int inbox_bytes = 0;
  if (shape.is_w4a8()) {
    layout.panels = 1;
    inbox_bytes = turn_inbox_bytes(shape, split);
  } else if (!shape.splits()) {
    const int spare = kMaxSharedBytes - ring_bytes - scale_bytes - barrier_bytes - queue_bytes;
    layout.panels = std::clamp(spare / bytes_per_panel, 1, panels_per_tile(shape));
  } else if (!shape.swapped()) {
    layout.panels = panels_per_tile(shape);
    layout.panels_offset = 0;  // With no tile to follow, they can take the ring's place.
    inbox_bytes = turn_inbox_bytes(shape, split);
  } else if (split > 1) {
    inbox_bytes = round_up(fragment_count(shape), split) * kFragmentBytes;
  }
  layout.inbox_offset =
      std::max(ring_bytes, layout.panels_offset + layout.panels * bytes_per_panel);
  layout.scales_offset = layout.inbox_offset + inbox_bytes;
  layout.barriers_offset = layout.scales_offset + scale_bytes;
  layout.queue_offset = layout.barriers_offset + barrier_bytes;
  layout.handover_offset = layout.queue_offset - handover_bytes;
  layout.bytes = layout.queue_offset + queue_bytes;
  return layout;
}

}  // namespace octavo::plan

// How an sm90 kernel divides its shared memory. The planner and the kernels both read this.
#pragma once

#include <algorithm>

#include "numeric/integer.hpp"
#include "plan/sm90/kernel_shape.hpp"
#include "plan/target.hpp"

namespace octavo::plan::sm90 {

inline constexpr int kSharedBytesPerSm = kH100.shared_bytes;
inline constexpr int kMaxSharedBytes = kSharedBytesPerSm - kReservedBytesPerBlock;

/// A fragment is a warp's 16 x 8 piece of the sums: four floats a lane.
inline constexpr int kFragmentCols = 8;
inline constexpr int kFragmentBytes = kWarpRows * kFragmentCols * 4;

inline constexpr int kTileQueueBytes = 912;  ///< For a grouped kernel.

/// `records` has no bytes for groups in a format with no records.
constexpr int weight_bytes(const KernelShape& shape, const records::Layout& records) {
  return shape.channels * shape.weight_row_bytes() +
         shape.channels / records::kRows * records.group_bytes;
}

/// The next stage's tokens must be aligned to swizzle.
constexpr int stage_bytes(const KernelShape& shape, const records::Layout& records = {}) {
  return round_up(shape.tokens * shape.token_row_bytes() + weight_bytes(shape, records), 1024);
}

// Scales that change along K come in a second ring, of *slots*.

constexpr bool has_float_scales(const KernelShape& shape) {
  return !shape.operands.has_exact_sums() && !shape.has_records();
}

constexpr int token_scale_count(const KernelShape& shape) {
  return shape.promotes() ? shape.tokens : 0;
}

/// One step's. They are padded for 16-byte loads, or to put a channel's steps in different banks.
constexpr int channel_scale_count(const KernelShape& shape) {
  return round_up(shape.channels / shape.channels_per_scale, 4) + (shape.decodes() ? 4 : 0);
}

/// A row-major matrix keeps a token's scales side by side, and each row costs L2 a request. So
/// slots are a sector wide where requests are the limit, and otherwise as narrow as TMA allows.
constexpr int steps_per_slot(const KernelShape& shape) {
  if (!has_float_scales(shape)) return 1;
  const bool is_short_of_room = shape.is_large() || shape.channels_per_scale == 1;
  return is_short_of_room && !shape.swapped ? 4 : 8;
}

constexpr int stages_per_slot(const KernelShape& shape) {
  return steps_per_slot(shape) * shape.k_per_scale / shape.depth;
}

/// A slot holds token scales and then channel scales, padded for TMA's swizzle. Otherwise it holds
/// the integers that belong to the codes, if there are any and no record has them.
constexpr int slot_bytes(const KernelShape& shape) {
  if (!has_float_scales(shape)) return shape.operands.description().group_bytes * shape.channels;
  const int steps = steps_per_slot(shape);
  const int bytes = (token_scale_count(shape) + channel_scale_count(shape)) * steps * 4;
  return shape.swapped ? bytes : round_up(bytes, 32 * steps);
}

/// The most slots that a ring of stages refers to. Each tile starts a slot, so its last may be
/// short.
constexpr int slot_count(const KernelShape& shape, int stages, int k_blocks) {
  const int span = stages_per_slot(shape);
  const int later = stages - 1;
  if (shape.splits()) return 1 + ceil_div(later, span);
  const int per_tile = ceil_div(k_blocks, span);
  const int last = k_blocks - (per_tile - 1) * span;
  const int rest = later % k_blocks;
  const int in_rest = rest == 0 ? 0 : 1 + ceil_div(std::max(rest - last, 0), span);
  return 1 + later / k_blocks * per_tile + in_rest;
}

/// A tile's *factors* turn its sums into results: a scale for each token and channel, a bias for
/// each channel, and where weights may have zeros, those and the tokens' sums.
constexpr int factor_bytes(const KernelShape& shape) {
  const int zeros = shape.operands.description().has_zeros ? shape.channels + shape.tokens : 0;
  return (shape.tokens + 2 * shape.channels + zeros) * 4;
}

// A warp's results leave in *subtiles*, through its own *staging* buffers, in 16 bits.

/// A swapped persistent tile leaves a warpgroup in TMA boxes of this many tokens.
inline constexpr int kBoxTokens = 64;

/// An unswapped subtile is the widest of TMA's swizzle spans that divides the tile.
constexpr int subtile_cols(const KernelShape& shape) {
  if (shape.swapped) return std::min(shape.cols(), 2 * kFragmentCols);
  return shape.cols() % 64 == 0 ? 64 : 32;
}

constexpr int subtile_count(const KernelShape& shape) {
  return shape.mma_tiles() * shape.cols() / subtile_cols(shape);
}

constexpr int subtile_sum_bytes(const KernelShape& shape) {
  return subtile_cols(shape) / kFragmentCols * kFragmentBytes;
}

constexpr int buffer_bytes(const KernelShape& shape) {
  if (!shape.swapped) return kWarpRows * subtile_cols(shape) * 2;
  if (!shape.splits()) return kWarpRows * kBoxTokens * 2;
  // A slice's buffer first takes the other's sums for the subtiles that it finishes.
  if (shape.slices > 1) return ceil_div(subtile_count(shape), 2) * subtile_sum_bytes(shape);
  return std::min(subtile_count(shape), 4) * kFragmentBytes;
}

/// The most buffers that a warp has use for. A fourth box would cost its kernel a stage.
constexpr int useful_buffers(const KernelShape& shape) {
  if (!shape.swapped) return subtile_count(shape);
  return shape.splits() ? 1 : std::min(shape.tokens / kBoxTokens, 3);
}

/// Each subtile's sums go to one block of the cluster, which has a place for every other's.
constexpr int inbox_bytes(const KernelShape& shape, int split) {
  const int owned = ceil_div(shape.slice_warps() * subtile_count(shape), split);
  return owned * (split - 1) * subtile_sum_bytes(shape);
}

/// The stages come first: they and the staging after them need 1024-byte alignment to swizzle.
struct SharedLayout {
  int stages = 0;
  int stage_bytes = 0;
  int buffers = 0;  ///< Of staging, for each consumer warp.
  int staging_offset = 0;
  int inbox_offset = 0;  ///< Where a split cluster's sums meet.
  int slots_offset = 0;
  int barriers_offset = 0;   ///< Full and empty for each stage, then the inbox's, and padding.
  int handovers_offset = 0;  ///< Full and empty for the factors, then for each warpgroup's staging.
  int factors_offset = 0;
  int queue_offset = 0;  ///< A grouped kernel's tiles, and what goes with them.
  int bytes = 0;
};

/// The result may exceed `kMaxSharedBytes`, which means that so many stages do not fit.
constexpr SharedLayout shared_layout(const KernelShape& shape, int stages, int slots, int split,
                                     const records::Layout& records = {}) {
  constexpr int kPairBytes = 16;
  const int ring_bytes = stages * stage_bytes(shape, records);
  const int bytes_per_buffer = shape.consumer_warps() * buffer_bytes(shape);
  const auto with = [&](int buffers) {
    SharedLayout layout{
        .stages = stages, .stage_bytes = stage_bytes(shape, records), .buffers = buffers};
    // With no tile to follow, large staging can take the ring's place.
    layout.staging_offset = shape.splits() && !shape.swapped ? 0 : ring_bytes;
    layout.inbox_offset = std::max(ring_bytes, layout.staging_offset + buffers * bytes_per_buffer);
    layout.slots_offset = layout.inbox_offset + (shape.splits() ? inbox_bytes(shape, split) : 0);
    layout.barriers_offset = layout.slots_offset + slots * slot_bytes(shape);
    layout.handovers_offset = layout.barriers_offset + (stages + 1) * kPairBytes;
    const int handovers = 1 + (shape.has_store_warp() ? shape.consumers() : 0);
    layout.factors_offset = layout.handovers_offset + handovers * kPairBytes;
    layout.queue_offset = layout.factors_offset + factor_bytes(shape);
    layout.bytes = layout.queue_offset + (shape.family == Family::grouped ? kTileQueueBytes : 0);
    return layout;
  };
  if (shape.splits() || shape.swapped) return with(useful_buffers(shape));
  const int spare = kMaxSharedBytes - with(0).bytes;
  return with(std::clamp(spare / bytes_per_buffer, 1, useful_buffers(shape)));
}

}  // namespace octavo::plan::sm90

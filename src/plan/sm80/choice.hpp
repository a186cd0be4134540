// How a launch divides its warps and its shared memory.
#pragma once

#include <algorithm>

#include "numeric/host_device.hpp"
#include "plan/request.hpp"
#include "plan/schedule.hpp"
#include "plan/sm80/kernel_table.hpp"

namespace octavo::plan::sm80 {

/// A token's row of the output staging, in words. The padding puts a fragment's four pairs of
/// tokens in different banks.
OCTAVO_HOST_DEVICE constexpr int staging_pitch(int slice_warps) {
  return slice_warps * kWarpChannels + 4;
}

inline constexpr int kSchedulerBytes = 64;  ///< For the next tile of work that may be grouped.

/// What the kernel is told of a `Choice`.
struct Layout {
  Divisor slice_warps;
  int turns;
  int split;
  int in_flight;  ///< Stages.
  int lead;       ///< Blocks of K that are loaded before the first is multiplied.
  int ring_offset;
  int ring_bytes;
  int stage_bytes;
  int weight_bytes;  ///< A warp's part of a stage.
  int stage_scales;
  int scheduler_offset;
};

/// The block's warps form `split` slices, and each slice takes every `split`th block of K.
struct Choice {
  int kernel = 0;  ///< An index into `kKernels`.
  int slice_warps = 1;
  int split = 1;
  int stages = 0;
  int scale_bytes = 0;  ///< What a stage holds for each warp: floats, or its records' groups.

  const Kernel& shape() const { return kKernels.at(kernel); }
  int channels() const { return slice_warps * kWarpChannels; }
  int warps() const { return slice_warps * split; }
  /// The float scales that a stage holds for each channel.
  int stage_scales() const {
    return shape().mainloop == Mainloop::records ? 0 : scale_bytes / kWarpScaleBytes;
  }

  /// The slices' operand buffers come first, and then the ring. At the end of a tile, the output
  /// staging takes their place.
  Layout layout() const {
    const Kernel& kernel = shape();
    const int in_flight = stages - kernel.idle_stages();
    const int weight_bytes = kernel.weight_bytes(scale_bytes);
    const int stage_bytes = split * kernel.token_bytes() + warps() * weight_bytes;
    const int ring_offset = split * kernel.buffer_bytes();
    const int staging_bytes = 4 * split * kernel.tokens * staging_pitch(slice_warps);
    return {.slice_warps = Divisor(slice_warps),
            .turns = kernel.turns(slice_warps),
            .split = split,
            .in_flight = in_flight,
            .lead = in_flight * split,
            .ring_offset = ring_offset,
            .ring_bytes = stages * stage_bytes,
            .stage_bytes = stage_bytes,
            .weight_bytes = weight_bytes,
            .stage_scales = stage_scales(),
            .scheduler_offset = std::max(
                {ring_offset + stages * stage_bytes, kernel.interleaved_bytes(), staging_bytes})};
  }

  int shared_bytes() const {
    return layout().scheduler_offset + (shape().work == Work::dense ? 0 : kSchedulerBytes);
  }

  /// The blocks that one SM holds at once.
  int resident_blocks(const Request& request) const {
    if (request.capped) return 1;
    const int by_memory = request.target.shared_bytes / (shared_bytes() + kReservedBytesPerBlock);
    return std::max(1, std::min(shape().resident_warps() / warps(), by_memory));
  }

  /// For the channels from `first_channel` up to `n`.
  TileGrid grid(int m, int n, int k, int first_channel = 0) const {
    TileGrid grid = TileGrid::of(shape().tokens, channels(), m, n - first_channel, k,
                                 shape().depth(), shape().operands.token_bytes());
    grid.first_channel = first_channel;
    return grid;
  }
};

}  // namespace octavo::plan::sm80

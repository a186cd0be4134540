// A row of the kernel table, as compile-time constants, and a thread's place within it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/element.cuh"
#include "cuda/ptx/shared.cuh"
#include "plan/kernel_table.hpp"
#include "plan/shared_layout.hpp"

namespace octavo::gpu::sm90 {

using plan::kBlockK;
using plan::kFragmentCols;
using plan::kSlabRows;
using plan::kTurnTokens;
using plan::kWarpRows;
using plan::kWarpSize;

/// "Rows" and "cols" are wgmma's: tokens and channels, or the reverse in a swapped kernel.
template <class Row>
struct Tiling {
  static constexpr plan::KernelShape kShape = Row::kShape;

  static constexpr bool kSwapped = kShape.swapped();
  static constexpr bool kSplits = kShape.splits();  ///< And so never multicasts.
  static constexpr bool kPacked = kShape.is_w4a8();
  static constexpr bool kOverlaps = kShape.overlaps();
  static constexpr bool kUsesMmaSync = kShape.uses_mma_sync();
  static constexpr bool kQuantizes = false;
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kChannels = kShape.channels;
  static constexpr int kCols = kShape.cols();
  static constexpr int kSlabs = kShape.slabs();
  static constexpr int kFragments = kCols / kFragmentCols;  ///< For each warp and slab.
  static constexpr int kTurns = turn_count(kShape);
  static constexpr int kChannelsPerScale = kShape.channels_per_scale;
  static constexpr int kKPerScale = kShape.k_per_scale;
  static constexpr int kStepsPerStage = kBlockK / kKPerScale;

  static constexpr int kConsumerWarps = kShape.consumer_warps();  ///< The producers follow.
  static constexpr int kThreads = kShape.threads();
  static constexpr int kMaxResident = kShape.max_resident();
  static constexpr bool kTradesRegisters = kShape.trades_registers();
  static constexpr int kTradedRegisters = kShape.traded_registers();

  static constexpr int kStageBytes = stage_bytes(kShape);
  static constexpr int kSlotBytes = slot_bytes(kShape);
  static constexpr int kStepsPerSlot = steps_per_slot(kShape);
  static constexpr int kStagesPerSlot = stages_per_slot(kShape);
  static constexpr int kChannelScaleCount = channel_scale_count(kShape);
  static constexpr int kPanelCols = panel_cols(kShape);
  static constexpr int kPanelsPerTile = panels_per_tile(kShape);
  static constexpr int kPanelsPerSlab = kPanelsPerTile / kSlabs;
  static constexpr int kPanelBytes = panel_bytes(kShape);
  static constexpr bool kSwizzlesPanels = swizzles_panels(kShape);
};

template <int kIndex>
struct DenseRow {
  static constexpr plan::KernelShape kShape = plan::kKernels[kIndex];
};

/// The twin that takes a lone token unquantised.
template <plan::Format kFormat>
struct Quantizing : Tiling<DenseRow<plan::quantizing_kernel(kFormat)>> {
  static constexpr bool kQuantizes = true;
};

/// Calls `body` with the `Tiling` of table row `kernel`, which is of this format and family.
template <plan::Format kFormat, plan::Family kFamily, int kIndex = 0, class Body>
void with_tiling(int kernel, Body body) {
  if constexpr (kIndex < plan::kKernelCount) {
    if constexpr (plan::kKernels[kIndex].format == kFormat &&
                  plan::kKernels[kIndex].family == kFamily) {
      if (kernel == kIndex) return body(Tiling<DenseRow<kIndex>>{});
    }
    with_tiling<kFormat, kFamily, kIndex + 1>(kernel, body);
  }
}

__device__ __forceinline__ std::uint32_t shared_memory_start() {
  extern __shared__ __align__(1024) std::byte memory[];
  return ptx::shared_address(memory);
}

struct Seat {
  /// The shuffle proves to the compiler that this is uniform, so what follows from it stays in
  /// uniform registers, where wgmma and TMA want their operands.
  int warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x) / kWarpSize, 0);
  int lane = static_cast<int>(threadIdx.x) % kWarpSize;
  /// Shuffled so that it stays in a register. Otherwise loops recompute it from a slow special one.
  std::uint32_t shared = __shfl_sync(kAllLanes, shared_memory_start() + lane, 0);

  __device__ std::byte* shared_at(int offset) const {
    return ptx::shared_pointer<std::byte>(shared + offset);
  }

  __device__ int warpgroup() const { return warp / plan::kWarpsPerGroup; }

  /// The first tile row of this warpgroup's slab.
  template <class T>
  __device__ int slab_row(int slab) const {
    return (warpgroup() * T::kSlabs + slab) * kSlabRows;
  }

  /// The first tile row of this warp's part of that slab.
  template <class T>
  __device__ int warp_row(int slab) const {
    return slab_row<T>(slab) + warp % plan::kWarpsPerGroup * kWarpRows;
  }

  /// Value `i` of a fragment lies at row `row() + 8 * (i / 2)`, column `col() + i % 2`.
  __device__ int row() const { return lane / 4; }
  __device__ int col() const { return lane % 4 * 2; }
};

/// Which of its turns a warp has the sums of.
struct Turns {
  std::uint32_t bits = ~0U;

  __device__ bool has(int turn) const { return (bits >> turn & 1) != 0; }
};

/// A consumer thread's share of a tile: for each slab, four values from each fragment in turn.
template <class T>
using Sums = float[T::kSlabs][T::kCols / 2];

}  // namespace octavo::gpu::sm90

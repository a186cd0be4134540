// A row of the kernel table, as constants that device code can read.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/sm90/params.hpp"

namespace octavo::gpu::sm90 {

/// "Rows" and "cols" are wgmma's: tokens and channels, or the reverse in a swapped kernel.
template <class Row>
struct Tiling {
  static constexpr KernelShape kShape = Row::kShape;

  static constexpr Format kFormat = kShape.operands.weights;
  static constexpr DType kTokenType = kShape.operands.tokens;
  static constexpr bool kSwapped = kShape.swapped;
  static constexpr bool kSplits = kShape.splits();  ///< And so never multicasts.
  static constexpr bool kGrouped = kShape.family == Family::grouped;
  static constexpr bool kDecodes = kShape.decodes();
  static constexpr bool kPromotes = kShape.promotes();
  static constexpr bool kOverlaps = kShape.overlaps();
  static constexpr bool kUsesMmaSync = kShape.uses_mma_sync();
  static constexpr bool kQuantizes = kShape.quantizes;
  static constexpr bool kHasRecords = kShape.has_records();
  static constexpr bool kHasZeros = kShape.operands.description().has_zeros;

  static constexpr int kTokens = kShape.tokens;
  static constexpr int kChannels = kShape.channels;
  static constexpr int kDepth = kShape.depth;
  static constexpr int kCols = kShape.cols();
  static constexpr int kMmaTiles = kShape.mma_tiles();
  static constexpr int kFragments = kCols / kFragmentCols;  ///< For each warp and MMA tile.
  static constexpr int kMmasPerStage = kShape.token_row_bytes() / kMmaBytes;

  static constexpr int kSlices = kShape.slices;
  static constexpr int kSliceWarps = kShape.slice_warps();
  static constexpr int kConsumers = kShape.consumers();
  static constexpr int kConsumerWarps = kShape.consumer_warps();  ///< The loaders follow.
  static constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
  static constexpr int kThreads = kShape.threads();
  static constexpr bool kHasStoreWarp = kShape.has_store_warp();
  static constexpr int kMaxResident = kShape.max_resident();
  static constexpr bool kTradesRegisters = kShape.trades_registers();
  static constexpr int kLoaderRegisters = kShape.loader_registers();
  static constexpr int kTradedRegisters = kShape.traded_registers();

  static constexpr Lines kTokenLines = token_lines(kShape);
  static constexpr Lines kWeightLines = weight_lines(kShape);
  static constexpr int kTokenBytes = kTokens * kShape.token_row_bytes();  ///< In a stage.
  static constexpr int kStageBytes = stage_bytes(kShape);  ///< Records add their scales to it.

  static constexpr int kChannelsPerScale = kShape.channels_per_scale;
  static constexpr int kKPerScale = kShape.k_per_scale;
  static constexpr int kStepsPerStage = kDepth / kKPerScale;
  static constexpr int kSlotBytes = slot_bytes(kShape);
  static constexpr int kStepsPerSlot = steps_per_slot(kShape);
  static constexpr int kStagesPerSlot = stages_per_slot(kShape);
  static constexpr int kTokenScaleCount = token_scale_count(kShape);
  static constexpr int kChannelScaleCount = channel_scale_count(kShape);

  static constexpr int kSubtiles = subtile_count(kShape);
  static constexpr int kSubtileCols = subtile_cols(kShape);
  static constexpr int kSubtilesAcross = kSubtiles / kMmaTiles;
  static constexpr int kBufferBytes = buffer_bytes(kShape);
  static constexpr int kUsefulBuffers = useful_buffers(kShape);

  using Sum = std::conditional_t<kShape.operands.has_exact_sums(), int, float>;
};

template <int kIndex>
struct TableRow {
  static constexpr KernelShape kShape = kKernels[kIndex];
};

/// Calls `visit` with the `Tiling` of row `kernel`, which has these operands.
template <Format kWeights, DType kTokens, bool kGrouped>
void with_tiling(int kernel, const auto& visit) {
  with_kernel(kernel, [&]<int kIndex>(std::integral_constant<int, kIndex>) {
    using T = Tiling<TableRow<kIndex>>;
    if constexpr (T::kFormat == kWeights && T::kTokenType == kTokens && T::kGrouped == kGrouped) {
      visit(T{});
    }
  });
}

/// A consumer thread's share of a tile: for each MMA tile, four values from each fragment in turn.
template <class T>
using Sums = T::Sum[T::kMmaTiles][T::kCols / 2];

template <class T>
using Results = float[T::kMmaTiles][T::kCols / 2];

/// The subtiles that a warp holds the totals of.
struct Subtiles {
  std::uint32_t bits = ~0U;

  __device__ bool has(int subtile) const { return (bits >> subtile & 1) != 0; }
};

}  // namespace octavo::gpu::sm90

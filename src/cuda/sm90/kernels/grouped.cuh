// The grouped kernel: the dense kernel's pipeline and mainloop, fed by a scheduler that reads
// the counts. The consumers take each tile in the shape that suits its number of tokens.
#pragma once

#include <cstdint>

#include "cuda/sm90/epilogue/factors.cuh"
#include "cuda/sm90/epilogue/swapped.cuh"
#include "cuda/sm90/epilogue/unswapped.cuh"
#include "cuda/sm90/epilogue/workspace_sums.cuh"
#include "cuda/sm90/load/grouped_operands.cuh"
#include "cuda/sm90/load/scales.cuh"
#include "cuda/sm90/mainloop/promoting.cuh"
#include "cuda/sm90/pipeline/scheduler.cuh"

namespace octavo::gpu::sm90 {

/// Part of a stage, as a swapped tile of its own.
template <class Stage, int kIndex>
struct NarrowRow {
  static constexpr KernelShape kShape = [] {
    KernelShape shape = Stage::kShape;
    shape.tokens = kNarrowTokens[kIndex];
    shape.swapped = true;
    return shape;
  }();
};

template <class Stage>
class GroupedConsumer {
 public:
  __device__ GroupedConsumer(const GroupedParams& params, int split, const Thread& thread)
      : params_(params), thread_(thread), pipeline_(params.ring, thread), split_(split) {}

  __device__ __forceinline__ void run(TileQueue queue) {
    for (;; ++round_) {
      const plan::Tile& tile = queue.pop();
      if (tile.tokens == 0) break;
      take_in_narrowest(tile);
      // Without this ptxas takes the loop for divergent, and the ring out of uniform registers.
      __syncwarp();
    }
    Staging<Stage>::reclaim();
  }

 private:
  static constexpr int kNarrowShapes = kNarrowTokens.size();

  template <int kIndex = 0>
  __device__ __forceinline__ void take_in_narrowest(const plan::Tile& tile) {
    if constexpr (kIndex == kNarrowShapes) {
      if (thread_.mma_row<Stage>() >= tile.tokens) return stand_by(tile);
      take<Stage, UnswappedEpilogue<Stage>>(tile);
    } else {
      using T = Tiling<NarrowRow<Stage, kIndex>>;
      if (tile.tokens > T::kTokens) return take_in_narrowest<kIndex + 1>(tile);
      take<T, SwappedEpilogue<T, Stage>>(tile);
    }
  }

  /// A warpgroup with no tokens in its MMA tile only keeps in step with the ring.
  __device__ __forceinline__ void stand_by(const plan::Tile& tile) {
#pragma unroll 1
    for (int stages = tile.blocks(); stages > 0; --stages, pipeline_.advance()) {
      pipeline_.wait_until_full();
      pipeline_.release();
    }
    pipeline_.end_tile();
    Finisher<Stage>(params_, thread_).skip(round_);
  }

  template <class T, class Epilogue>
  __device__ __forceinline__ void take(const plan::Tile& tile) {
    if (split_ > 1) WorkspaceSums<Stage>(params_, split_, thread_).open();
    Sums<T> sums;
    multiply_promoting<T>(pipeline_, tile.blocks(), thread_, sums);
    // A block that takes a part of K takes nothing after it, so its factors need no release.
    if (split_ > 1 && !WorkspaceSums<Stage>(params_, split_, thread_).template add_up<T>(sums))
      return;
    Finisher<Stage>(params_, thread_).template finish<T>(round_, sums, {}, [&](auto& results) {
      Epilogue(params_, thread_).store(tile, results);
    });
  }

  const GroupedParams& params_;
  const Thread& thread_;
  Pipeline<Stage> pipeline_;
  int split_;
  std::uint32_t round_ = 0;
};

template <class T>
__device__ __forceinline__ void load_tiles(const GroupedParams& params, const Division& division,
                                           const Thread& thread, TileQueue queue) {
  const int role = thread.warp - T::kConsumerWarps;
  if (role == 0) {
    if (!ptx::elect_one()) return;
    GroupedOperandLoader<T> loader(params, thread);
    for (auto tile = queue.pop(); tile.tokens > 0; tile = queue.pop()) loader.load(tile, queue);
    loader.finish();
  } else if (role == 1) {
    if (!params.ring.streams_scales) return;
    ScaleLoader<T> loader(params, thread);
    for (auto tile = queue.pop(); tile.tokens > 0; tile = queue.pop()) loader.load(tile);
  } else if (role == 3 && params.factors.any) {
    FactorLoader<T> loader(params, thread);
    for (auto tile = queue.pop(); tile.tokens > 0; tile = queue.pop()) loader.load(tile);
  } else if (role == 2 && cluster_rank(params.ring) == 0) {
    schedule_tiles(params, division, queue);
  }
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, 1)
    grouped_matmul(const __grid_constant__ GroupedParams params) {
  static_assert(T::kTradesRegisters);  // Hence a whole warpgroup of loaders.
  static_assert(kMaxSharedBytes / T::kStageBytes + 4 <= TileQueue::kSlots);
  const Thread thread;
  const TileQueue queue(params.ring, thread);
  Pipeline<T>(params.ring, thread).template init<ScaleLoader<T>>(params.ring, thread);
  if (threadIdx.x == 0) {
    Handover::of_factors(params.ring, thread).init(kWarpSize, T::kConsumerThreads);
  }
  if (threadIdx.x == kWarpSize) queue.init();
  if (thread.warp == T::kConsumerWarps && ptx::elect_one()) {
    ptx::prefetch_map(&params.weights.whole);
    for (const CUtensorMap& map : params.token_boxes) ptx::prefetch_map(&map);
  }
  ptx::publish_barriers(params.ring.sharers > 1);
  ptx::wait_for_prior_grid();
  const Division division = divide_work(params, queue, thread);

  // The scheduler needs more registers than a loader keeps in the dense kernel.
  constexpr int kHandedBack = 8;
  if (thread.warp >= T::kConsumerWarps) {
    ptx::shrink_registers<T::kLoaderRegisters + 2 * kHandedBack>();
    load_tiles<T>(params, division, thread, queue);
  } else {
    ptx::grow_registers<T::kTradedRegisters - kHandedBack>();
    GroupedConsumer<T>(params, division.split, thread).run(queue);
  }
}

}  // namespace octavo::gpu::sm90

// The kernel: a schedule's tiles, each through a mainloop and the epilogue.
#pragma once

#include <cstddef>
#include <tuple>

#include "cuda/ptx/grid.cuh"
#include "cuda/sm80/epilogue/store.cuh"
#include "cuda/sm80/mainloop/integer.cuh"
#include "cuda/sm80/mainloop/interleaved.cuh"
#include "cuda/sm80/mainloop/promoting.cuh"
#include "cuda/sm80/mainloop/records.cuh"
#include "cuda/sm80/mainloop/weight_only.cuh"
#include "cuda/sm80/mainloop/widening.cuh"
#include "cuda/sm80/pipeline/tile_scheduler.cuh"

namespace octavo::gpu::sm80 {

/// The mainloop that goes round the ring, in the order of `Mainloop`. The interleaved one falls
/// back on the widening one.
template <class T>
using RingMainloop = std::tuple_element_t<
    static_cast<std::size_t>(T::kMainloop),
    std::tuple<WideningMainloop<T>, WideningMainloop<T>, IntegerMainloop<T>, WeightOnlyMainloop<T>,
               PromotingMainloop<T>, RecordsMainloop<T>>>;

/// False, with nothing stored, if the tile's scales do not allow it.
template <class T>
__device__ __forceinline__ bool try_interleaved(const Params& params, auto find_tile) {
  const ThreadCoords thread(T{}, params.layout);
  const plan::Tile tile = find_tile();
  InterleavedMainloop<T> mainloop(params, tile, thread);
  Sums<T, float> sums = {};
  const bool is_right = mainloop.multiply(tile.end_block, sums);
  if (T::kScalesSums && __syncthreads_and(is_right ? 1 : 0) == 0) return false;
  store<T, RingMainloop<T>>(sums, params, find_tile());
  return true;
}

/// The tile is found afresh for the epilogue, as large ones have no registers to hold it. The
/// epilogue ends with a barrier.
template <class T>
__device__ __forceinline__ void compute_tile(const Params& params, auto find_tile) {
  // FP8 tensor cores keep too few bits for a running sum.
  if constexpr (T::kMainloop == Mainloop::interleaved && kWidens) {
    if (try_interleaved<T>(params, find_tile)) return;
  }
  using Loop = RingMainloop<T>;
  const plan::Tile tile = find_tile();
  const ThreadCoords thread(T{}, params.layout);
  Loop mainloop(params, tile, thread);
  Ring<T> ring(params.layout, thread, tile.end_block);
  Sums<T, typename Loop::Finisher::Sum> sums = {};
  mainloop.multiply(ring, sums);
  store<T, Loop>(sums, params, find_tile());
}

template <class T>
__global__ void __maxnreg__(T::kRegisters) pipelined_matmul(const __grid_constant__ Params params) {
  ptx::wait_for_prior_grid();
  if constexpr (T::kWork == Work::dense) {
    const plan::PersistentSchedule& schedule = params.schedule.dense;
    // NOLINTNEXTLINE(modernize-use-integer-sign-comparison): std::cmp_less is host-only.
    for (unsigned unit = blockIdx.x; unit < schedule.units(); unit += gridDim.x) {
      compute_tile<T>(params, [&] { return schedule.tile(static_cast<int>(kept(unit))); });
    }
  } else {
    const TileScheduler<T> scheduler(params);
    while (scheduler.advance()) compute_tile<T>(params, [&] { return scheduler.tile(); });
  }
}

/// Calls `visit` with the tiling of `kernel`. Only those for these operands are instantiated.
template <Format kWeights, DType kTokens, int kIndex = 0>
void with_tiling(int kernel, auto visit) {
  if constexpr (kIndex < plan::sm80::kKernelCount) {
    using T = Tiling<kIndex>;
    if constexpr (T::kFormat == kWeights && T::kTokenType == kTokens) {
      if (kernel == kIndex) visit(T{});
    }
    with_tiling<kWeights, kTokens, kIndex + 1>(kernel, visit);
  }
}

template <Format kWeights, DType kTokens>
void launch_kernel(int kernel, const Params& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  with_tiling<kWeights, kTokens>(
      kernel, [&]<class T>(T) { launch<pipelined_matmul<T>>(params, shape, device, stream); });
}

/// The type of `launch_kernel`, with which a file in `instances` compiles it.
using Launcher = void(int, const Params&, const LaunchShape&, const DeviceScope&, void*);

}  // namespace octavo::gpu::sm80

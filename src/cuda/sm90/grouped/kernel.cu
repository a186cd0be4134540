// The grouped kernel: the persistent kernel's pipeline and mainloop, fed by a scheduler that reads
// the counts. The consumers take each tile in the shape that suits its number of tokens.
#include "cuda/sm90/grouped/code_producer.cuh"
#include "cuda/sm90/grouped/scheduler.cuh"
#include "cuda/sm90/grouped/split_sums.cuh"
#include "cuda/sm90/mainloop.cuh"
#include "cuda/sm90/panel_epilogue.cuh"
#include "cuda/sm90/scale_producer.cuh"
#include "cuda/sm90/swapped_epilogue.cuh"

namespace octavo::gpu::sm90 {
namespace {

template <int kIndex>
struct GroupedRow {
  static constexpr plan::KernelShape kShape = plan::kGroupedKernels[kIndex];
};

/// Part of a stage, as a swapped tile of its own.
template <class Stage, int kIndex>
struct NarrowRow {
  static constexpr plan::KernelShape kShape = {plan::Family::split_k, plan::kNarrowTokens[kIndex],
                                               Stage::kChannels, Stage::kChannelsPerScale,
                                               Stage::kKPerScale};
};

template <class Stage>
class Consumer {
 public:
  __device__ Consumer(const GroupedParams& params, int split, const Seat& seat)
      : params_(params), seat_(seat), pipeline_(params.ring, seat), split_(split) {}

  __device__ __forceinline__ void run(TileQueue queue) {
    for (;;) {
      const plan::Tile& tile = queue.pop();
      if (tile.tokens == 0) break;
      take_in_narrowest(tile);
      // Without this ptxas takes the loop for divergent, and the ring out of uniform registers.
      __syncwarp();
    }
    Panels<Stage>::reclaim();
  }

 private:
  static constexpr int kNarrowShapes = plan::kNarrowTokens.size();

  template <int kIndex = 0>
  __device__ __forceinline__ void take_in_narrowest(const plan::Tile& tile) {
    if constexpr (kIndex == kNarrowShapes) {
      if (seat_.slab_row<Stage>(0) >= tile.tokens) return stand_by(tile);
      take<Stage, PanelEpilogue<Stage, true>>(tile);
    } else {
      using T = Tiling<NarrowRow<Stage, kIndex>>;
      if (tile.tokens > T::kTokens) return take_in_narrowest<kIndex + 1>(tile);
      take<T, SwappedEpilogue<T, Stage>>(tile);
    }
  }

  /// A warpgroup with no tokens in its slab only keeps in step with the ring.
  __device__ __forceinline__ void stand_by(const plan::Tile& tile) {
#pragma unroll 1
    for (int stages = tile.end_block - tile.first_block; stages > 0;
         --stages, pipeline_.advance()) {
      pipeline_.wait_until_full();
      pipeline_.release();
    }
    pipeline_.end_tile();
  }

  template <class T, class Epilogue>
  __device__ __forceinline__ void take(const plan::Tile& tile) {
    if (split_ > 1) SplitSums<Stage>(params_, split_, seat_).open();
    Sums<T> sums = {};
    multiply<T>(pipeline_, tile.end_block - tile.first_block, seat_, sums);
    if (split_ > 1 && !SplitSums<Stage>(params_, split_, seat_).template add_up<T>(sums)) return;
    Epilogue(params_.output, params_.ring.layout, seat_).store(tile, sums);
  }

  const GroupedParams& params_;
  const Seat& seat_;
  Pipeline<Stage> pipeline_;
  int split_;
};

template <class T>
__device__ __forceinline__ void produce(const GroupedParams& params, const Division& division,
                                        const Seat& seat, TileQueue queue) {
  const int role = seat.warp - T::kConsumerWarps;
  if (role == 0) {
    if (!ptx::elect_one()) return;
    GroupedCodeProducer<T> producer(params, seat);
    for (auto tile = queue.pop(); tile.tokens > 0; tile = queue.pop()) producer.load(tile, queue);
    producer.finish();
  } else if (role == 1) {
    ScaleProducer<T> producer(params.scales, params.token_scales.get(), params.ring, seat);
    for (auto tile = queue.pop(); tile.tokens > 0; tile = queue.pop()) producer.load(tile);
  } else if (role == 2 && cluster_rank(params.ring) == 0) {
    schedule_tiles(params, division, queue);
  }
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, 1)
    grouped_matmul(const __grid_constant__ GroupedParams params) {
  static_assert(T::kTradesRegisters);  // Hence a whole warpgroup of producers.
  const Seat seat;
  const TileQueue queue(params.ring, seat);
  Pipeline<T>(params.ring, seat).init_barriers(seat);
  if (threadIdx.x == kWarpSize) queue.init();
  if (seat.warp == T::kConsumerWarps && ptx::elect_one()) {
    ptx::prefetch_map(&params.weights.whole);
    for (const CUtensorMap& map : params.token_boxes) ptx::prefetch_map(&map);
  }
  ptx::publish_barriers(params.ring.sharers > 1);
  ptx::wait_for_prior_grid();
  const Division division = divide_work(params, queue, seat);

  // The scheduler needs more registers than a producer keeps in the dense kernel.
  constexpr int kHandedBack = 8;
  if (seat.warp >= T::kConsumerWarps) {
    ptx::shrink_registers<plan::kProducerRegisters + 2 * kHandedBack>();
    produce<T>(params, division, seat, queue);
  } else {
    ptx::grow_registers<T::kTradedRegisters - kHandedBack>();
    Consumer<T>(params, division.split, seat).run(queue);
  }
}

template <int kIndex = 0>
void launch_row(int kernel, const auto&... arguments) {
  if (kernel == kIndex) return launch<grouped_matmul<Tiling<GroupedRow<kIndex>>>>(arguments...);
  if constexpr (kIndex + 1 < plan::kGroupedKernels.size()) {
    launch_row<kIndex + 1>(kernel, arguments...);
  }
}

}  // namespace

void launch_kernel(int kernel, const GroupedParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  launch_row(kernel, params, shape, device, stream);
}

}  // namespace octavo::gpu::sm90

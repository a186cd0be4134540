// The indexer's scores with wgmma. A tile's keys are its rows, and a group's heads its columns.
//
//   key loader:   one warp, which streams keys and their scales through a ring
//   query loader: one warp, which brings the next job's queries and weights to a spare buffer
//   consumers:    two warpgroups, which take tiles by turns. One multiplies while the other weighs
#include <cstddef>
#include <cstdint>

#include "cuda/indexer/epilogue.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/pipeline/thread.cuh"

namespace octavo::gpu::scoring {
namespace {

using plan::sm90::kWarpgroupSize;
using sm90::Thread;

constexpr int kConsumers = 2;
constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
constexpr int kStages = 10;
// A wait sees only a parity, so whoever waits on a stage must do so on every lap.
static_assert(kStages % kConsumers == 0);

/// A place in a ring of `kSize`.
template <int kSize>
struct Position {
  int index = 0;
  std::uint32_t lap = 0;

  __device__ void advance(int steps = 1) {
    index += steps;
    lap ^= index >= kSize ? 1 : 0;
    index -= index >= kSize ? kSize : 0;
  }
};

template <int kSize>
struct Barriers {
  ptx::Barrier full[kSize];
  ptx::Barrier empty[kSize];

  __device__ void init(int lane, int loaders, int consumers) {
    if (lane >= kSize) return;
    ptx::init(&full[lane], loaders);
    ptx::init(&empty[lane], consumers);
  }

  __device__ void wait_until_full(Position<kSize> at) { ptx::wait(&full[at.index], at.lap); }

  /// On the first lap that parity counts as complete.
  __device__ void wait_until_empty(Position<kSize> at) { ptx::wait(&empty[at.index], at.lap ^ 1); }
};

template <int kHeads, int kColumns>
struct Block {
  static constexpr int kRows = kColumns / kHeads;
  using Jobs = Share<kThreads, kRows>;

  // The first two are multiples of the swizzle's 1,024 bytes.
  std::byte queries[2][kColumns * kMostWidth];
  std::byte keys[kStages][kTileKeys * kMostWidth];
  float scales[kStages][kTileKeys];
  float weights[2][kColumns];
  Barriers<kStages> stages;
  Barriers<2> buffers;
  ptx::Barrier turns[kConsumers];
  Jobs::Shared jobs;

  __device__ void init(int lane) {
    stages.init(lane, 1, kWarpgroupSize);
    buffers.init(lane, WarpLanes::kCount, kConsumers * kWarpgroupSize);
    if (lane < kConsumers) ptx::init(&turns[lane], kWarpgroupSize);
  }

  __device__ void load_keys(const Sm90Params& params, Jobs share, int lane) {
    // A page is read once if its request is one group. Otherwise other blocks want it too.
    const std::uint64_t policy = ptx::cache_policy(params.groups_per_request.value() == 1);
    const int box_keys = params.box_keys;
    Position<kStages> stage;
    for (Job job{}; share.next(job);) {
      const int request = params.groups_per_request.quotient(job.group);
      const int end = (job.first_tile + job.tiles) * kTileKeys;
      Slot own{};
#pragma unroll 1
      for (int key = job.first_tile * kTileKeys, box = 0; key < end; key += box_keys, ++box) {
        // Each lane looks up a box's page. One that no row has repeats the last that some row has.
        if (box % WarpLanes::kCount == 0) {
          own =
              params.step.keys.find(request, min(key + lane * box_keys, (job.end - 1) & -box_keys));
        }
        const Slot slot{WarpLanes::from(box, own.page), WarpLanes::from(box, own.key)};
        if (ptx::elect_one()) load_box(params, slot, stage, key % kTileKeys, policy);
        if ((key + box_keys) % kTileKeys == 0) stage.advance();
      }
    }
  }

  __device__ void load_box(const Sm90Params& params, Slot slot, Position<kStages> stage,
                           int first_key, std::uint64_t policy) {
    ptx::Barrier* const full = &stages.full[stage.index];
    if (first_key == 0) {
      stages.wait_until_empty(stage);
      ptx::fence_async_proxy();  // The scales were read with plain loads.
      ptx::arrive_expecting(full, sizeof keys[0] + sizeof scales[0]);
    }
    ptx::load_box(&keys[stage.index][first_key * kMostWidth],
                  {&params.codes, slot.key, 0, slot.page}, full, policy);
    ptx::load_box(&scales[stage.index][first_key], {&params.scales, slot.page, slot.key}, full,
                  policy);
  }

  __device__ void load_queries(const Sm90Params& params, Jobs share, int lane) {
    const std::uint64_t policy = ptx::cache_policy(false);
    Position<2> buffer;
    for (Job job{}; share.next(job); buffer.advance()) {
      ptx::Barrier* const full = &buffers.full[buffer.index];
      buffers.wait_until_empty(buffer);
      if (lane < kRows) {
        ptx::expect(full, kHeads * kMostWidth);
        ptx::load_box(&queries[buffer.index][lane * kHeads * kMostWidth],
                      {&params.queries, 0, 0, Row(params, job.group, lane).index}, full, policy);
      }
#pragma unroll
      for (int first = 0; first < kColumns; first += WarpLanes::kCount) {
        weights[buffer.index][first + lane] = weight_of(
            params.step, Row(params, job.group, first / kHeads).index, first % kHeads + lane);
      }
      ptx::arrive(full);
    }
  }

  __device__ void consume(const Params& params, Jobs share, const Thread& thread) {
    using Finish = Epilogue<kHeads, kRows>;
    const int consumer = thread.warpgroup();
    const int own_key = thread.warp % sm90::kWarpsPerGroup * kWarpKeys + Finish::own_key();
    Position<kStages> stage{consumer};
    Position<2> buffer;
    std::uint32_t turn = consumer == 0 ? 1 : 0;  // The first goes without waiting.
    int tile = consumer;
    for (Job job{}; share.next(job); tile -= job.tiles, buffer.advance()) {
      buffers.wait_until_full(buffer);
      const Finish epilogue(params, job.group, 0, [&](int i) { return weights[buffer.index][i]; });
      const ptx::WgmmaOperand heads(queries[buffer.index]);
#pragma unroll 1
      for (; tile < job.tiles; tile += kConsumers, stage.advance(kConsumers), turn ^= 1) {
        stages.wait_until_full(stage);
        const float scale = scales[stage.index][own_key];
        const ptx::WgmmaOperand codes(keys[stage.index]);
        float products[kColumns / 2];
        // Multiplying at once, both would finish together, and the tensor cores would then idle.
        ptx::wait(&turns[consumer], turn);
        ptx::wgmma_begin();
#pragma unroll
        for (int k = 0; k < kMostWidth; k += 32)
          ptx::wgmma_fp8(products, codes + k, heads + k, k > 0);
        ptx::wgmma_commit();
        ptx::arrive(&turns[1 - consumer]);
        ptx::wgmma_wait<0>(products);
        ptx::arrive(&stages.empty[stage.index]);
        epilogue.store([&](int i) { return products[i]; }, 1,
                       (job.first_tile + tile) * kTileKeys + own_key, scale);
      }
      ptx::arrive(&buffers.empty[buffer.index]);
    }
  }
};

template <int kHeads, int kColumns>
__global__ void __launch_bounds__(kThreads, 1)
    score_tiles(const __grid_constant__ Sm90Params params) {
  constexpr bool kMovesRegisters = kColumns == kMostColumns;
  const Thread thread;
  auto& block = *thread.shared_at<Block<kHeads, kColumns>>(0);
  if (thread.warp == 0) block.init(thread.lane);
  if (thread.warp == 1 && ptx::elect_one()) {
    ptx::prefetch_map(&params.queries);
    ptx::prefetch_map(&params.codes);
    ptx::prefetch_map(&params.scales);
  }
  ptx::publish_barriers(false);
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  const typename Block<kHeads, kColumns>::Jobs share(params, block.jobs);
  if (thread.warpgroup() < kConsumers) {
    if constexpr (kMovesRegisters) ptx::grow_registers<232>();
    block.consume(params, share, thread);
  } else {
    if constexpr (kMovesRegisters) ptx::shrink_registers<40>();
    const int loader = thread.warp % sm90::kWarpsPerGroup;
    if (loader == 0) block.load_keys(params, share, thread.lane);
    if (loader == 1) block.load_queries(params, share, thread.lane);
  }
}

template <int kHeads, int kColumns = kFewestColumns>
void start(const Sm90Params& params, const DeviceScope& device, void* stream) {
  if constexpr (kColumns < kMostColumns) {
    if (params.group_rows * kHeads > kColumns) {
      return start<kHeads, 2 * kColumns>(params, device, stream);
    }
  }
  const LaunchShape shape{.blocks = params.step.sm_count,
                          .threads = kThreads,
                          .shared_bytes = sizeof(Block<kHeads, kColumns>)};
  launch<score_tiles<kHeads, kColumns>>(params, shape, device, stream);
}

}  // namespace

void launch_sm90(const Sm90Params& params, int heads, const DeviceScope& device, void* stream) {
  if (heads == kFewHeads) {
    start<kFewHeads>(params, device, stream);
  } else {
    start<kMostHeads>(params, device, stream);
  }
}

}  // namespace octavo::gpu::scoring

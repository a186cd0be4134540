// The indexer's scores with wgmma. A tile's keys are its rows, and a group's heads its columns.
//
//   consumers:    two warpgroups, which take tiles by turns. One multiplies while the other weighs
//   key loaders:  a warp for each consumer, which streams keys and their scales through a ring
//   query loader: one warp, which prepares the next job in a spare buffer
#include <algorithm>
#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/indexer/consumer.cuh"
#include "cuda/sm90/indexer/loaders.cuh"

namespace octavo::gpu::scoring {
namespace {

template <int kHeads, int kColumns>
__global__ void __launch_bounds__(kThreads, 1)
    score_tiles(const __grid_constant__ Sm90Params params) {
  constexpr bool kMovesRegisters = kColumns == kMostColumns;
  const sm90::Thread thread;
  auto& shared = *thread.shared_at<Shared<kHeads, kColumns>>(0);
  if (thread.warp == 0) shared.init(thread.lane);
  if (thread.warp == 1 && ptx::elect_one()) {
    ptx::prefetch_map(&params.queries);
    ptx::prefetch_map(&params.codes);
    ptx::prefetch_map(&params.scales);
  }
  ptx::warm_parameters<Params>(params);
  ptx::publish_barriers(false);
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  const typename Shared<kHeads, kColumns>::Jobs share(params, shared.jobs);
  if (thread.warpgroup() < kConsumers) {
    if constexpr (kMovesRegisters) ptx::grow_registers<232>();
    Consumer(shared, thread).run(params);
  } else {
    if constexpr (kMovesRegisters) ptx::shrink_registers<40>();
    const int loader = thread.warp % sm90::kWarpsPerGroup;
    if (loader < kConsumers) load_keys(shared, params, share, loader, thread.lane);
    if (loader == kConsumers) load_queries(shared, params, share, thread.lane);
  }
}

template <int kHeads, int kColumns = kFewestColumns>
void start(const Sm90Params& params, const DeviceScope& device, void* stream) {
  if constexpr (kColumns < kMostColumns) {
    if (params.group_rows * kHeads > kColumns) {
      return start<kHeads, 2 * kColumns>(params, device, stream);
    }
  }
  // Two blocks on one SM would hold up a long launch, but being alone delays the start of any.
  constexpr int kManyTiles = 128;
  const std::int64_t most_tiles =
      std::int64_t{params.groups()} * ceil_div(params.step.ranges.max_length, kTileKeys);
  const int least_bytes =
      most_tiles / params.step.sm_count > kManyTiles ? kH100.bytes_to_be_alone() : 0;
  const LaunchShape shape{
      .blocks = params.step.sm_count,
      .threads = kThreads,
      .shared_bytes = std::max<int>(sizeof(Shared<kHeads, kColumns>), least_bytes)};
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

// The indexer's scores with wgmma. A tile's keys are its rows, and a group's heads its columns.
//
//   consumers:    two warpgroups. One multiplies while the other weighs
//   key loaders:  two warps, which stream keys and their scales through a ring
//   query loader: one warp, which prepares the next job in a spare buffer
//   the last warp: prefetches the first keys
#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cuda/sm90/indexer/consumer.cuh"
#include "cuda/sm90/indexer/loaders.cuh"
#include "cuda/sm90/indexer/split_consumer.cuh"

namespace octavo::gpu::scoring {
namespace {

/// The narrowest leaves room for a block of any selection, which can then start early.
template <class L>
inline constexpr int kRegisters = L::kColumns == kFewestColumns ? 72 : 168;

template <class L>
__global__ void __maxnreg__(kRegisters<L>) score_tiles(const __grid_constant__ Sm90Params params) {
  constexpr bool kMovesRegisters = L::kColumns >= kMostColumns;
  const sm90::Thread thread;
  auto& shared = *thread.shared_at<Shared<L>>(0);
  if (thread.warp == 0) shared.init(thread.lane);
  if (thread.warp == 1 && ptx::elect_one()) {
    ptx::prefetch_map(&params.queries);
    ptx::prefetch_map(&params.codes);
    ptx::prefetch_map(&params.scales);
  }
  ptx::warm_parameters<Params>(params);
  ptx::publish_barriers(false);
  if (thread.warpgroup() < kConsumers) {
    if constexpr (kMovesRegisters) ptx::grow_registers<232>();
    find_share(shared, params);
    std::conditional_t<L::kSplitsRelu, SplitConsumer<L>, Consumer<L>>(shared, thread).run(params);
  } else {
    if constexpr (kMovesRegisters) ptx::shrink_registers<40>();
    const int loader = thread.warp % sm90::kWarpsPerGroup;
    if (loader > kKeyLoaders) prefetch_keys(params, shared.opening.take(), thread.lane);
    ptx::wait_for_prior_grid();
    if (loader == 0 && thread.lane == 0) ptx::arrive(&shared.prior_grid_ended);
    ptx::admit_next_grid();
    if (loader < kKeyLoaders) load_keys(shared, params, loader, thread.lane);
    if (loader == kKeyLoaders) load_queries(shared, params, thread.lane);
  }
}

template <class L>
void start(const Sm90Params& params, const DeviceScope& device, void* stream) {
  // Two blocks on one SM would hold up a long launch, but being alone delays the start of any.
  constexpr int kManyTiles = 128;
  const std::int64_t most_tiles =
      std::int64_t{params.groups()} * ceil_div(params.step.ranges.max_length, kTileKeys);
  const int least_bytes =
      most_tiles / params.step.sm_count > kManyTiles ? kH100.bytes_to_be_alone() : 0;
  const LaunchShape shape{.blocks = params.step.sm_count,
                          .threads = kThreads,
                          .shared_bytes = std::max<int>(sizeof(Shared<L>), least_bytes)};
  launch<score_tiles<L>>(params, shape, device, stream);
}

template <int kHeads, int kRows = kFewestColumns / kHeads>
void choose(const Sm90Params& params, const DeviceScope& device, void* stream) {
  if (params.splits_relu) return start<Layout<kHeads, kTallestGroup, true>>(params, device, stream);
  if constexpr (kRows * kHeads < kMostColumns) {
    if (params.group_rows > kRows) return choose<kHeads, 2 * kRows>(params, device, stream);
  }
  start<Layout<kHeads, kRows>>(params, device, stream);
}

}  // namespace

void launch_sm90(const Sm90Params& params, int heads, const DeviceScope& device, void* stream) {
  (heads == kFewHeads ? choose<kFewHeads> : choose<kMostHeads>)(params, device, stream);
}

}  // namespace octavo::gpu::scoring

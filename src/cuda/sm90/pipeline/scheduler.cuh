// The warp that chooses a cluster's tiles.
#pragma once

#include <cstdint>

#include "cuda/sm90/pipeline/counter.cuh"
#include "cuda/sm90/pipeline/tile_queue.cuh"
#include "cuda/warp.cuh"
#include "plan/work_index.hpp"

namespace octavo::gpu::sm90 {

/// How the launch divides its work. Every block reaches the same answer from the counts.
struct Division {
  int cluster;  ///< This block's.
  int clusters;
  plan::Mix mix;
  int split;
};

/// The whole block calls this. It counts the units in each of the cursor's first windows, so that
/// the scheduler can start at the right one; the last count takes in all later windows.
__device__ __forceinline__ Division divide_work(const GroupedParams& params, const TileQueue& queue,
                                                const Thread& thread) {
  const plan::GroupedSchedule& schedule = params.schedule;
  for (int window = thread.warp; window * kWarpSize < schedule.groups().slots();
       window += static_cast<int>(blockDim.x) / kWarpSize) {
    const plan::Group group = schedule.groups().at(window * kWarpSize + thread.lane);
#pragma unroll
    for (const plan::List list : {plan::List::light, plan::List::heavy}) {
      const std::uint32_t units = __reduce_add_sync(kAllLanes, schedule.units_of(group, list));
      if (thread.lane == 0) atomicAdd(queue.window_units(list) + min(window, kWarpSize - 1), units);
    }
  }
  __syncthreads();
  const auto total = [&](plan::List list) {
    const std::uint32_t own = queue.window_units(list)[WarpLanes::index()];
    // Only groups that overlap can come to so many that the work indices would overflow.
    return static_cast<int>(min(__reduce_add_sync(kAllLanes, own), 1U << 29));
  };
  const plan::Mix mix(total(plan::List::light), total(plan::List::heavy));
  const int paired = params.ring.sharers - 1;
  const int clusters = static_cast<int>(gridDim.x) >> paired;
  return {.cluster = static_cast<int>(blockIdx.x) >> paired,
          .clusters = clusters,
          .mix = mix,
          .split = schedule.split_for(mix.size(), clusters)};
}

/// A cluster starts on the work index with its own number, and then draws more. Units differ in
/// cost, and drawing keeps those that share weights together in time, and so in L2.
__device__ __forceinline__ void schedule_tiles(const GroupedParams& params,
                                               const Division& division, TileQueue queue) {
  const int lane = WarpLanes::index();
  const int rank = lane & (params.ring.sharers - 1);
  const plan::Mix& mix = division.mix;
  int work = division.cluster / division.split;
  plan::WorkReader<WarpLanes> reader(params.schedule, mix);
  reader.start_at(work, queue.window_units(plan::List::light)[lane],
                  queue.window_units(plan::List::heavy)[lane]);

  while (work < mix.size()) {
    plan::Tile tile = params.schedule.tile<WarpLanes>(reader.place_of(work), rank);
    if (division.split > 1) {
      tile = params.schedule.part(tile, division.cluster % division.split, division.split);
    }
    const bool has_work = tile.tokens > 0;
    if (has_work && lane == rank) queue.push(tile, rank);
    const bool draws = mix.size() > division.clusters;
    const Counter counter(params.counters, 0);
    if (draws && work < division.clusters && lane == 0) counter.open();
    __syncwarp();
    if (has_work) queue.wait_until_wanted();
    if (!draws) break;
    // Every work index leads to one draw, so there are as many draws as indices.
    work = division.clusters + WarpLanes::from(0, lane == 0 ? counter.count(mix.size()) : 0);
  }
  if (lane == rank) queue.push({}, rank);
}

}  // namespace octavo::gpu::sm90

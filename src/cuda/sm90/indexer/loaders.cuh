// The warps that bring keys and queries to shared memory. Each walks through the block's jobs.
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/indexer/start.cuh"

namespace octavo::gpu::scoring {

inline constexpr int kKeyLoaders = kConsumers;
inline constexpr int kHalfTile = kTileKeys / 2;

/// A page is read once if its request is one group. It should then leave L2 to the scores, but only
/// to a block's last ones, which can stay there. Before those, making way measures slower.
__device__ __forceinline__ std::uint64_t key_policy(const Params& params, std::int64_t tiles_left) {
  constexpr int kLastTileRows = 512;  // All blocks' are a third of L2.
  return ptx::cache_policy(params.groups_per_request.value() == 1 &&
                           tiles_left * params.group_rows < kLastTileRows);
}

/// One thread calls this for an empty stage. `second` matters only if a box is half a tile.
__device__ __forceinline__ void load_tile(auto& shared, const Sm90Params& params, int stage,
                                          Slot first, Slot second, std::uint64_t policy) {
  ptx::Barrier* const full = &shared.stages.full[stage];
  const auto load_box = [&](Slot slot, int key) {
    ptx::load_box(&shared.keys[stage][key * kMostWidth], {&params.codes, slot.key, 0, slot.page},
                  full, policy);
    ptx::load_box(&shared.scales[stage][key], {&params.scales, slot.page, slot.key}, full, policy);
  };
  ptx::fence_async_proxy();  // The scales were read with plain loads.
  ptx::arrive_expecting(full, sizeof shared.keys[0] + sizeof shared.scales[0]);
  load_box(first, 0);
  if (params.box_keys == kHalfTile) load_box(second, kHalfTile);
}

/// Streams every other tile. A single warp could not issue them all as fast as memory delivers.
__device__ __forceinline__ void load_keys(auto& shared, const Sm90Params& params, int loader,
                                          int lane) {
  Jobs jobs(shared, params);
  Position<kStages> stage{loader};
  for (int tile = loader; jobs.job().tiles > 0; tile -= jobs.job().tiles, jobs.advance()) {
    const Job& job = jobs.job();
    const int request = params.groups_per_request.quotient(job.group);
    while (tile < job.tiles) {
      const std::uint64_t policy = key_policy(params, jobs.tiles() - tile);
      // Each lane looks up half a tile. A box that no row has repeats the last that some row has.
      const int own_tile = job.first_tile + tile + (lane >> 1) * kKeyLoaders;
      const int key = own_tile * kTileKeys + (lane & 1) * kHalfTile;
      const Slot own = params.step.keys.find(request, min(key, (job.end - 1) & -params.box_keys));
      const auto slot_of = [&](int half) {
        return Slot{WarpLanes::from(half, own.page), WarpLanes::from(half, own.key)};
      };
#pragma unroll 1
      for (int half = 0; half < WarpLanes::kCount && tile < job.tiles; half += 2) {
        const Slot first = slot_of(half);
        const Slot second = slot_of(half + 1);
        shared.stages.wait_until_empty(stage);
        if (ptx::elect_one()) load_tile(shared, params, stage.index, first, second, policy);
        stage.advance(kKeyLoaders);
        tile += kKeyLoaders;
      }
    }
  }
}

/// Lane `i` has the index of the group's row `i`. A woven box may reach into the next request's
/// rows, whose scores are not stored.
template <class L>
__device__ __forceinline__ void load_heads(std::byte* columns, const Sm90Params& params,
                                           int own_row, ptx::Barrier* full) {
  constexpr int kBoxHeads = is_woven(L::kRows) ? 2 : L::kHeads;
  const std::uint64_t policy = ptx::cache_policy(false);
  if (ptx::elect_one()) ptx::expect(full, L::kRows * L::kHeads * kMostWidth);
#pragma unroll
  for (int band = 0; band < L::kRows / L::kBandRows; ++band) {
    const int row = WarpLanes::from(band * L::kBandRows, own_row);
    if (!ptx::elect_one()) continue;
#pragma unroll 8
    for (int head = 0; head < L::kHeads; head += kBoxHeads) {
      ptx::load_box(columns + (band * L::kBandColumns + head * L::kBandRows) * kMostWidth,
                    {&params.queries, head, 0, row}, full, policy);
    }
  }
}

/// Lane `i` has the index of the group's row `i`. Padding gets the weight 0. `meanwhile` runs
/// while the loads are in flight.
template <int kHeads, int kColumns>
__device__ __forceinline__ void load_weights(float (&columns)[kColumns], const ScoreStep& step,
                                             int own_row, int lane, const auto& meanwhile) {
  constexpr int kLanes = WarpLanes::kCount;
  const auto head_of = [&](int i) { return i * kLanes % kHeads + lane; };
  // The type is chosen once, so that no branch keeps the loads from being in flight together.
  with_float_type(step.queries.weights.dtype, [&]<class T>(T) {
    T own[kColumns / kLanes];
#pragma unroll
    for (int i = 0; i < kColumns / kLanes; ++i) {
      const int row = WarpLanes::from(i * kLanes / kHeads, own_row);
      own[i] = *element<T>(step.queries.weights, row, min(head_of(i), step.heads() - 1));
    }
    meanwhile();
#pragma unroll
    for (int i = 0; i < kColumns / kLanes; ++i) {
      columns[i * kLanes + lane] = head_of(i) < step.heads() ? static_cast<float>(own[i]) : 0;
    }
  });
}

/// Fills the spare buffer for the next job.
template <class L>
__device__ __forceinline__ void load_queries(Shared<L>& shared, const Sm90Params& params,
                                             int lane) {
  Jobs jobs(shared, params);
  for (Position<2> buffer;; buffer.advance(), jobs.advance()) {
    ptx::Barrier* const full = &shared.buffers.full[buffer.index];
    auto& brief = shared.briefs[buffer.index];
    shared.buffers.wait_until_empty(buffer);
    if (lane == 0) brief.job = jobs.job();
    if (jobs.job().tiles == 0) {
      ptx::arrive(full);
      return;
    }
    const int member = lane & (L::kRows - 1);
    const Row row(params, jobs.job().group, member);
    load_heads<L>(shared.queries[buffer.index], params, row.index, full);
    load_weights<L::kHeads>(brief.weights, params.step, row.index, lane, [&] {
      if (lane == member) brief.rows[member] = Destination::of(params, row, jobs.job());
    });
    ptx::arrive(full);
  }
}

}  // namespace octavo::gpu::scoring

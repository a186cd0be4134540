// How a scoring block finds its share, and what it does while the prior grid still runs.
//
// That grid could change the ranges, but seldom does. So the block *guesses* its share from what
// they hold. The guess's first tiles are its *opening*, and some of their keys are drawn into L2.
// Once the grid has ended, the loaders start on the opening while the consumers check the guess. A
// wrong opening only wastes its time: it reads everything afresh, and so stores the same scores as
// the block that really has those tiles.
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/indexer/shared.cuh"

namespace octavo::gpu::scoring {

inline constexpr int kOpeningTiles = 16;

/// Only the wait can tell, so a loader waits and reports, and the consumers listen for a moment.
template <class L>
__device__ __forceinline__ bool prior_grid_runs(Shared<L>& shared) {
  constexpr int kTries = 4;
  bool has_ended = false;
#pragma unroll 1
  for (int tries = 0; tries < kTries && !has_ended; ++tries) {
    has_ended = cuda::ptx::mbarrier_test_wait_parity(&shared.prior_grid_ended, 0);
  }
  return ptx::all_of_first<kConsumerThreads>(!has_ended);
}

/// All consumers call this, as they have nothing to multiply yet. It waits for the prior grid.
template <class L>
__device__ __forceinline__ void find_share(Shared<L>& shared, const Params& params) {
  const bool guesses = prior_grid_runs(shared);
  if (!guesses && threadIdx.x == 0) shared.opening.give({});
  Share<L::kRows> share;
  bool has_share = false;
  Job guessed{};
  // As one loop, the second round finds its instructions in the cache.
#pragma unroll 1
  for (bool is_early = guesses;; is_early = false) {
    if (!is_early) {
      if (guesses) ptx::wait_for_prior_grid();  // Otherwise a loader has waited for all.
      ptx::admit_next_grid();
    }
    const Stretch<kConsumerThreads, L::kRows> stretch(params);
    // The vote is also the barrier that the scan needs between two uses.
    const bool is_same = params.groups() <= kConsumerThreads && stretch.last_job() == guessed;
    const bool is_known = guesses && !is_early && ptx::all_of_first<kConsumerThreads>(is_same);
    if (!is_known) has_share = stretch.finds(share, params, shared.scan);
    if (!is_early) break;
    // The split ReLU has no opening, as one more job would cost it more than it gains.
    if (has_share) shared.opening.give(share.split_off(L::kSplitsRelu ? 0 : kOpeningTiles));
    guessed = stretch.last_job();
  }
  if (has_share) shared.rest.give(share);
}

/// A spare warp calls this, so that nothing waits for its reading of the block table.
__device__ __forceinline__ void prefetch_keys(const Sm90Params& params, const Job& job, int lane) {
  // More get in the way of the prior grid, and of the first loads.
  constexpr int kPrefetchedBoxes = 4;
  const int key = job.first_tile * kTileKeys + lane * params.box_keys;
  const int end = min((job.first_tile + job.tiles) * kTileKeys, job.end);
  if (lane >= kPrefetchedBoxes || key >= end) return;
  const Slot slot = params.step.keys.find(params.groups_per_request.quotient(job.group), key);
  ptx::prefetch_box_to_l2({&params.codes, slot.key, 0, slot.page}, ptx::cache_policy(true));
  ptx::prefetch_box_to_l2({&params.scales, slot.page, slot.key}, ptx::cache_policy(true));
}

/// A warp's walk through the block's opening, and then through the rest of its share.
template <class L>
class Jobs {
 public:
  __device__ Jobs(Shared<L>& shared, const Params& params) : shared_(shared), params_(params) {
    const Job opening = shared.opening.take();
    share_ = {opening, opening.tiles};
    if (opening.tiles == 0) leave_opening();
  }

  __device__ const Job& job() const { return share_.job(); }
  __device__ std::int64_t tiles() const { return share_.tiles(); }

  __device__ void advance() {
    if (!is_opening_ || !leave_opening()) share_.advance(params_);
  }

 private:
  /// Says whether the rest's first job has any tiles left.
  __device__ bool leave_opening() {
    is_opening_ = false;
    share_ = shared_.rest.take();
    return job().tiles > 0;
  }

  Shared<L>& shared_;
  const Params& params_;
  Share<L::kRows> share_;
  bool is_opening_ = true;
};

}  // namespace octavo::gpu::scoring

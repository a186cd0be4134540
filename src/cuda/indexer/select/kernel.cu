// Each row's best k merits, exactly.
//
// A short row is ranked in a block's registers. A long one is read once, by a block or a cluster: a
// sample gives a cutoff that a few more than k entries should reach, and those candidates are then
// ranked like a short row. Should the sample mislead, one block ranks the row where it lies.
#include <cmath>
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/indexer/select/candidates.cuh"
#include "cuda/indexer/select/ranking.cuh"
#include "cuda/ptx/async_load.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace octavo::gpu {
namespace selection {
namespace {

using indexer::SelectStep;

static_assert(indexer::kMostSelected <= kMostCandidates);

struct Params {
  SelectStep step;
  Divisor blocks_per_row;
};

struct Shared {
  Candidates candidates;
  Ranking::Shared ranking;
  Pool pool;
};

struct Row {
  const Merit* merits;
  int length;
};

/// A cutoff that at least `k` of a long row's entries are very likely to reach, and not many more.
__device__ __forceinline__ Cutoff estimate_cutoff(Ranking& ranking, const Row& row, int k) {
  // One quad in 32, but no fewer than a quarter of a chunk's and no more than a chunk's.
  const int spacing = max(min(row.length / 2048, 32), ceil_div(row.length, kChunk));
  const int count = row.length / (4 * spacing) * 4;
  Entries sample(row.merits, 0, count, spacing);
  // Six standard deviations are three if a quad's neighbours always agree.
  const float expected = __fdividef(static_cast<float>(k), static_cast<float>(spacing));
  const int wanted = min(static_cast<int>(expected + 6 * expected * rsqrtf(expected)) + 4, count);
  // A few more candidates cost less than another pass.
  const int slack = max(kMostCandidates / spacing - wanted, 0) / 4;
  Cutoff cutoff = ranking.cutoff_for(sample, wanted, slack);
  if (cutoff.last_tie < count) cutoff.last_tie = cutoff.last_tie / 4 * 4 * spacing + 3;
  return cutoff;
}

/// Collects those of block `rank`'s part of the row, and counts them.
__device__ __forceinline__ int collect(Candidates& candidates, Ranking& ranking, const Row& row,
                                       int k, int rank, const Divisor& blocks) {
  const int part = round_up(blocks.quotient(row.length) + 1, WarpLanes::kCount);
  const Cutoff cutoff = estimate_cutoff(ranking, row, k);
  Entries entries(row.merits, rank * part, min((rank + 1) * part, row.length));
  const int count = ranking.list(entries, cutoff, kMostCandidates, [&](int place, int position) {
    candidates.positions[place] = position;
    // Registers cannot be indexed, and the line is still in cache.
    ptx::load_word(&candidates.merits[place], row.merits + position);
  });
  ptx::commit_loads();
  ptx::wait_for_loads_but<0>(0);
  __syncthreads();
  return count;
}

__device__ __forceinline__ void write(const Matrix& out, int row, const auto& position_at) {
  int* const first = element<int>(out, row, 0);
#pragma unroll 4
  for (int i = thread(); i < static_cast<int>(out.cols); i += kThreads) {
    first[i * out.col_stride] = position_at(i);
  }
}

__global__ void __launch_bounds__(kThreads, 3) select_best(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) std::byte memory[];
  Shared& shared = *ptx::shared_pointer<Shared>(kept(ptx::shared_address(memory)));
  Candidates& candidates = shared.candidates;
  const SelectStep& step = params.step;
  const int k = step.k();
  const int blocks = params.blocks_per_row.value();
  const int index = params.blocks_per_row.quotient(static_cast<int>(blockIdx.x));
  const int rank = params.blocks_per_row.remainder(static_cast<int>(blockIdx.x));
  Ranking ranking(shared.ranking);
  if (blocks > 1) shared.pool.init(blocks);

  // A scoring kernel has waited for the ranges before it lets this one start.
  if (!step.follows_scoring()) ptx::wait_for_prior_grid();
  const Row row{element<Merit>(step.merits, index, 0), step.ranges.of_row(index).length};
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();

  Tally tally{};
  if (row.length > kChunk) {
    const int count = collect(candidates, ranking, row, k, rank, params.blocks_per_row);
    tally = blocks > 1 ? shared.pool.join(candidates, count, rank, blocks) : Tally{count, count};
  }
  if (rank > 0) return;
  if (row.length <= k) {
    write(step.out, index, [&](int i) { return i < row.length ? i : -1; });
    return;
  }

  const bool has_candidates = tally.candidates >= k && tally.entries <= kMostCandidates;
  Entries entries(has_candidates ? candidates.merits : row.merits, 0,
                  has_candidates ? tally.entries : row.length);
  // The merits are in registers by then, so their memory is free.
  int* const best = reinterpret_cast<int*>(candidates.merits);
  ranking.list(entries, ranking.cutoff_for(entries, k, 0), k,
               [&](int place, int entry) { best[place] = entry; });
  __syncthreads();
  write(step.out, index,
        [&](int i) { return has_candidates ? candidates.positions[best[i]] : best[i]; });
}

}  // namespace
}  // namespace selection

void run(const indexer::SelectStep& step, const Context& context) {
  using namespace selection;
  const int blocks = step.ranges.max_length > kChunk ? step.blocks_per_row : 1;
  launch<select_best>(Params{step, Divisor(blocks)},
                      {.blocks = step.ranges.rows() * blocks,
                       .threads = kThreads,
                       .cluster = blocks,
                       .shared_bytes = sizeof(Shared)},
                      DeviceScope(context.device_index), context.stream);
}

}  // namespace octavo::gpu

// Each row's best k merits, exactly, with a block or a cluster to a row.
#include <algorithm>
#include <cstddef>

#include "cuda/backend.hpp"
#include "cuda/indexer/select/row.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace octavo::gpu {
namespace selection {
namespace {

using indexer::SelectStep;

/// For many short rows. Eight of the first fit on an SM, or four of the second.
using Tiny = BlockShape<128, 32, 64, false>;
using Thrifty = BlockShape<256, 32, 64, false>;
/// More threads finish a row sooner, and two such blocks fit.
using Quick = BlockShape<512, 16, 64>;
/// It holds twice as many merits. No second one fits beside it, but the smallest scoring block
/// does.
using Roomy = BlockShape<512, 32, 72>;

struct Params {
  SelectStep step;
  Divisor blocks_per_row;
};

template <class Shape>
struct Shared {
  Candidates<Shape> candidates;
  Row row;
  Ranking<Shape>::Shared ranking;
  Ranking<Shape>::Team::Shared team;  ///< Only clusters are given room for it.
};

template <class Shape>
__global__ void __maxnreg__(Shape::kRegisters) select_best(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) std::byte memory[];
  auto& shared = *ptx::shared_pointer<Shared<Shape>>(kept(ptx::shared_address(memory)));
  const SelectStep& step = params.step;
  const Divisor& blocks = params.blocks_per_row;
  const int index = blocks.quotient(static_cast<int>(blockIdx.x));
  const int rank = blocks.remainder(static_cast<int>(blockIdx.x));
  ptx::warm_parameters(params);

  // A scoring kernel has waited for the ranges before it lets this one start.
  if (!step.follows_scoring()) ptx::wait_for_prior_grid();
  const bool has_peers = kHasClusters && Shape::kTakesLongRows && blocks.value() > 1;
  // Agreeing with others would take longer than ranking a chunk alone.
  const auto needs_peers = [&](int length) { return has_peers && length > Shape::kChunk; };
  if (thread() == 0) {
    const int length = step.ranges.of_row(index).length;
    const int quota =
        needs_peers(length) ? round_up(blocks.quotient(length - 1) + 1, kLineMerits) : length;
    shared.row = {.merits = element<Merit>(step.merits, index, 0),
                  .out = element<int>(step.out, index, 0),
                  .out_stride = step.out.col_stride,
                  .length = length,
                  .k = step.k(),
                  .part = {rank * quota, min(quota, length - rank * quota)},
                  .takes_sample = quota > Shape::kChunk};
  }
  Ranking<Shape> ranking(shared.ranking);
  if (has_peers) shared.team.init(rank, blocks.value());
  __syncthreads();
  const int length = shared.row.length;
  const bool is_shared = needs_peers(length);
  typename Ranking<Shape>::Team team(shared.team, !is_shared);
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();

  if (rank > 0 && !is_shared) return;
  if (length <= step.k()) {
    shared.row.template write<Shape>(0, step.k(), [&](int i) { return i < length ? i : -1; });
  } else {
    select_from(shared.row, shared.candidates, ranking, team);
  }
}

template <class Shape>
void start(const SelectStep& step, int blocks_per_row, int least_bytes, const Context& context) {
  const int team_bytes = sizeof(Shared<Shape>::team);
  const int bytes = static_cast<int>(sizeof(Shared<Shape>)) - (blocks_per_row > 1 ? 0 : team_bytes);
  launch<select_best<Shape>>(Params{step, Divisor(blocks_per_row)},
                             {.blocks = step.ranges.rows() * blocks_per_row,
                              .threads = Shape::kThreads,
                              .cluster = blocks_per_row,
                              .shared_bytes = std::max(bytes, least_bytes)},
                             DeviceScope(context.device_index), context.stream);
}

/// The largest cluster that every row can have at once.
int blocks_per_row(const SelectStep& step) {
  if (step.target.backend != Backend::sm90 || step.ranges.max_length <= Quick::kChunk) return 1;
  int blocks = kMaxCluster;
  while (blocks > 1 && step.target.clusters.at(blocks - 1) < step.ranges.rows()) --blocks;
  return blocks;
}

}  // namespace
}  // namespace selection

void run(const indexer::SelectStep& step, const Context& context) {
  using namespace selection;
  const int blocks = blocks_per_row(step);
  const bool is_short = step.ranges.max_length <= blocks * Quick::kChunk;
  if (step.ranges.rows() > step.target.sm_count) {
    const auto for_short_rows =
        step.ranges.max_length <= Tiny::kChunk ? start<Tiny> : start<Thrifty>;
    (is_short ? for_short_rows : start<Quick>)(step, 1, 0, context);
  } else if (is_short) {
    start<Quick>(step, blocks, step.target.bytes_to_be_alone(), context);
  } else {
    start<Roomy>(step, blocks, 0, context);
  }
}

}  // namespace octavo::gpu

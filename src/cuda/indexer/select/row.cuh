// Selects from one row, with a block or a team of them. Each block has a *part* of the row.
//
// A part that fits in registers is ranked there. A longer one is read once: a sample of the row
// gives a cutoff that a few more than k entries should reach, and those *candidates* stand in for
// the part. Should the sample mislead, the part is ranked where it lies.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "cuda/indexer/select/ranking.cuh"
#include "cuda/ptx/async_load.cuh"
#include "cuda/ptx/grid.cuh"
#include "plan/indexer/steps.hpp"

namespace octavo::gpu::selection {

inline constexpr int kMostCandidates = indexer::kMostSelected;
inline constexpr int kLineMerits = 32;

/// They lie in shared memory, in the order of their positions.
template <class Shape>
struct alignas(Quad) Candidates {
  static constexpr int kRoom = std::min(kMostCandidates, Shape::kChunk);

  Merit merits[kRoom];
  int positions[Shape::kTakesLongRows ? kRoom : 1];
};

/// It lies in shared memory too, which leaves the registers to the merits.
struct Row {
  Merit* merits;
  int* out;
  std::int64_t out_stride;
  int length;
  int k;
  indexer::Range part;  ///< It starts on a cache line.
  bool takes_sample;    ///< The same for a whole team.

  /// The whole block fills `count` of the result's places.
  template <class Shape>
  __device__ void write(int first, int count, const auto& position_at) const {
    int* const places = out + first * out_stride;
    const std::int64_t stride = out_stride;
#pragma unroll 4
    for (int i = thread(); i < count; i += Shape::kThreads) {
      places[i * stride] = position_at(i);
    }
  }

  /// Saves L2 from writing the part back to memory, unless it is so long that most has gone there.
  template <class Shape>
  __device__ void discard() const {
    constexpr int kLong = 65536;
    if (part.length >= kLong) return;
    for (int i = part.start + kLineMerits * thread(); i < part.end();
         i += kLineMerits * Shape::kThreads) {
      ptx::discard_line(merits + i);
    }
  }
};

/// A cutoff that at least `k` of a long row's entries are very likely to reach, and not many more.
template <class Shape>
__device__ __forceinline__ Cutoff estimate_cutoff(Ranking<Shape>& ranking, const Row& row) {
  constexpr int kUsualSpacing = 32;
  constexpr int kLeastSample = 2048;
  const int spacing =
      max(min(row.length / kLeastSample, kUsualSpacing), ceil_div(row.length, Shape::kChunk));
  const int count = row.length / (4 * spacing) * 4;
  const Glimpse glimpse(row.merits, row.length);
  Entries<Shape, Extent::one_chunk> sample(row.merits, 0, count, spacing);
  ranking.start_from(glimpse, row.length, row.k);
  // Six standard deviations are three if a quad's neighbours always agree.
  const float expected = __fdividef(static_cast<float>(row.k), static_cast<float>(spacing));
  const int wanted = min(static_cast<int>(expected + 6 * expected * rsqrtf(expected)) + 4, count);
  // A few more candidates cost less than another pass.
  const int slack = max(kMostCandidates / spacing - wanted, 0) / 4;
  typename Ranking<Shape>::Team alone;
  Cutoff cutoff = ranking.cutoff_for(sample, wanted, slack, alone);
  if (cutoff.last_tie < count) cutoff.last_tie = cutoff.last_tie / 4 * 4 * spacing + 3;
  return cutoff;
}

/// Counts a part's candidates, and collects them if they have room.
template <class Shape>
__device__ __forceinline__ int collect(Candidates<Shape>& candidates, Ranking<Shape>& ranking,
                                       const Row& row) {
  const Cutoff cutoff = estimate_cutoff(ranking, row);
  const Merit* const merits = row.merits;
  Entries<Shape, Extent::any> entries(merits, row.part.start, row.part.end());
  const int count =
      ranking.list(entries, cutoff, kMostCandidates, [&](const Marks& marks, int first) {
        marks.for_each(first, [&](int place, int position) {
          candidates.positions[place] = position;
          // Registers cannot be indexed, and the line is still in cache.
          ptx::load_word(&candidates.merits[place], merits + position);
        });
      });
  ptx::commit_loads();
  ptx::wait_for_loads_but<0>(0);
  __syncthreads();
  return count;
}

/// The row has more than `k` entries.
template <class Shape>
__device__ __forceinline__ void select_from(const Row& row, Candidates<Shape>& candidates,
                                            Ranking<Shape>& ranking,
                                            typename Ranking<Shape>::Team& team) {
  static_assert(!Shape::kTakesLongRows || kMostCandidates <= Shape::kChunk);
  const bool takes_sample = Shape::kTakesLongRows && row.takes_sample;
  const int count = takes_sample ? collect(candidates, ranking, row) : 0;
  // A block whose candidates overflow ranks its whole part, whatever the others do.
  const bool has_candidates =
      takes_sample && team.sum_over_blocks(count) >= row.k && count <= kMostCandidates;

  // The candidates' merits are in registers before this is written, so their memory is free.
  int* const best = reinterpret_cast<int*>(candidates.merits);
  const Glimpse glimpse = takes_sample ? Glimpse() : Glimpse(row.merits, row.length);
  const auto choose = [&](auto entries) {
    if (!takes_sample) ranking.start_from(glimpse, row.length, row.k);
    const Cutoff cutoff = ranking.cutoff_for(entries, row.k, 0, team);
    return ranking.list(entries, cutoff, row.k, [&](const Marks& marks, int first) {
      marks.write_indices<Shape::kOwn>(best + first);
    });
  };
  // Ranking from memory is rare, and takes small chunks to leave registers for its loops.
  using Whole = Entries<BlockShape<Shape::kThreads, 16, Shape::kRegisters>, Extent::any>;
  using Held = Entries<Shape, Extent::one_chunk>;
  const indexer::Range held = has_candidates ? indexer::Range{0, count} : row.part;
  const int chosen =
      takes_sample && !has_candidates
          ? choose(Whole(row.merits, row.part.start, row.part.end()))
          : choose(Held(has_candidates ? candidates.merits : row.merits, held.start, held.end()));
  __syncthreads();
  row.discard<Shape>();
  row.write<Shape>(ranking.taken_earlier(), chosen,
                   [&](int i) { return has_candidates ? candidates.positions[best[i]] : best[i]; });
}

}  // namespace octavo::gpu::selection

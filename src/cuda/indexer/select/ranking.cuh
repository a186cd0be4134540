// Finds the cutoff for some number of entries, and lists those that reach it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/indexer/block_scan.cuh"
#include "cuda/indexer/select/entries.cuh"
#include "cuda/indexer/select/team.cuh"
#include "cuda/indexer/select/window.cuh"

namespace octavo::gpu::selection {

/// The whole block makes every call.
template <class Shape>
class Ranking {
 public:
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kWarps = kThreads / WarpLanes::kCount;
  static constexpr int kBins = std::max(1024, 4 * kThreads);
  static constexpr int kOwnBins = kBins / kThreads;
  using Scan = BlockScan<int, kThreads>;
  using Team = selection::Team<kWarps, kOwnBins>;
  using OwnBins = Team::Bins;
  using Window = selection::Window<kBins>;

  /// What the team's blocks with lower ranks have.
  struct Earlier {
    int above;  ///< In higher bins.
    int count;
  };

  /// The bin of the last entry that is wanted.
  struct Boundary {
    int bin;
    int wanted;  ///< Of those in the bin.
    int count;
    Earlier earlier;
  };

  struct Shared {
    OwnBins bins[kThreads];  ///< Zero between passes.
    Scan scans[2];
    Window guess;
    Boundary boundary;
    int last_tie;
  };

  /// The block must pass a barrier before the first call.
  __device__ explicit Ranking(Shared& shared) : shared_(shared) { shared.bins[thread()] = {}; }

  /// Chooses the window that every search of this row starts with. A team's blocks agree on it.
  __device__ void start_from(const Glimpse& glimpse, int length, int k) {
    if (uniform_warp() == 0) {
      const auto guess = glimpse.window<Window>(length, k);
      if (thread() == 0) shared_.guess = guess;
    }
    __syncthreads();
  }

  /// One that `wanted` of the team's entries reach, and at most `slack` more. Each pass counts them
  /// in a narrower window, and there are seldom more than two.
  __device__ Cutoff cutoff_for(auto& entries, int wanted, int slack, Team& team) {
    Window window = shared_.guess;
#pragma unroll 1
    for (bool is_guess = true;; is_guess = false) {
      count(entries, window);
      const Boundary boundary = find_boundary(wanted, team);
      if (is_guess && Window::is_edge(boundary.bin)) {
        window = Window::everything();
        continue;
      }
      const Merit lowest = window.start_of(boundary.bin);
      if (boundary.count <= boundary.wanted + slack) return {lowest};
      if (window.shift == 0) {
        return {lowest, find_tie(entries, lowest, boundary.wanted - boundary.earlier.count)};
      }
      window = window.within(boundary.bin);
    }
  }

  /// How many entries of the team's blocks with lower ranks reach the last cutoff.
  __device__ int taken_earlier() const {
    const Boundary& boundary = shared_.boundary;
    return boundary.earlier.above + min(boundary.earlier.count, boundary.wanted);
  }

  /// Counts those that reach the cutoff, and calls `put(marks, place)` while they have `room`.
  /// A barrier parts the first chunk's loads from the first `put`.
  __device__ int list(auto& entries, const Cutoff& cutoff, int room, const auto& put) {
    return number(
        entries, [&] { return entries.reaching(cutoff); },
        [&](const Marks& marks, int place) {
          if (place + marks.count() <= room) put(marks, place);
        });
  }

 private:
  /// The two take turns, so that each one's barrier guards the other.
  __device__ Scan::Sums scan(int value) {
    turn_ ^= 1;
    return shared_.scans[turn_].of(value);
  }

  /// Calls `visit(marks, before)`, with the number of marks before these, and counts them all.
  __device__ int number(auto& entries, const auto& mark, const auto& visit) {
    int count = 0;
    entries.mark_chunks(mark, [&](const Marks& marks) {
      const auto [before, total] = scan(marks.count());
      visit(marks, count + before);
      count += total;
    });
    return count;
  }

  __device__ static int sum_of(const OwnBins& bins) {
    int sum = 0;
#pragma unroll
    for (const int count : bins.values) sum += count;
    return sum;
  }

  __device__ void count(auto& entries, const Window& window) {
    int* const bins = &shared_.bins[0].values[0];
    window.with_binning([&](const auto& bin_of) {
      entries.for_each_merit([&](Merit merit) { atomicAdd(bins + bin_of(merit), 1); });
    });
    __syncthreads();
  }

  /// Threads own the bins from the highest down. They also clear them.
  __device__ Boundary find_boundary(int wanted, Team& team) {
    const int place = kThreads - 1 - thread();
    OwnBins own = shared_.bins[place];
    shared_.bins[place] = {};
    if (team.is_alone()) {
      look_for_boundary(own, place, wanted - scan(sum_of(own)).before, {}, 0);
    } else {
      // Blocks trade slowly, so they first agree on a warp, and then pool only its bins.
      const auto warps = team.over_warps(WarpLanes::sum(sum_of(own)));
      const bool has_boundary = warps.before < wanted && wanted <= warps.before + warps.total;
      const OwnBins earlier = team.pool(own, has_boundary);
      if (has_boundary) {
        const auto before = [](const OwnBins& bins) {
          return Scan::running_sum(sum_of(bins)) - sum_of(bins);
        };
        look_for_boundary(own, place, wanted - warps.before - before(own), earlier,
                          warps.earlier + before(earlier));
      }
    }
    __syncthreads();
    return shared_.boundary;
  }

  /// `wanted` leaves out the entries in higher bins than these, of which earlier blocks have
  /// `above`.
  __device__ void look_for_boundary(const OwnBins& own, int place, int wanted,
                                    const OwnBins& earlier, int above) {
    if (wanted <= 0 || wanted > sum_of(own)) return;
    Boundary boundary{};
#pragma unroll
    for (int i = kOwnBins - 1; i >= 0; --i) {
      if (wanted > 0) boundary = {i, wanted, own.values[i], {above, earlier.values[i]}};
      wanted -= own.values[i];
      above += earlier.values[i];
    }
    boundary.bin += kOwnBins * place;
    shared_.boundary = boundary;
  }

  /// The `last_tie` that admits the first `wanted` entries with this merit, which may be none or
  /// all.
  __device__ int find_tie(auto& entries, Merit merit, int wanted) {
    if (wanted <= 0) return -1;
    const auto look = [&](const Marks& marks, int before) {
      if (wanted <= before || wanted > before + marks.count()) return;
      shared_.last_tie = marks.index_of(wanted - before);
    };
    const int ties = number(entries, [&] { return entries.equal_to(merit); }, look);
    __syncthreads();
    return wanted < ties ? shared_.last_tie : static_cast<int>(kMaxExtent);
  }

  Shared& shared_;
  int turn_ = 0;
};

}  // namespace octavo::gpu::selection

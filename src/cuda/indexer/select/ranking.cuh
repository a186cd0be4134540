// Finds the cutoff for some number of entries, and lists those that reach it.
#pragma once

#include <cstdint>

#include "cuda/indexer/block_scan.cuh"
#include "cuda/indexer/select/entries.cuh"
#include "cuda/indexer/select/team.cuh"

namespace octavo::gpu::selection {

/// The whole block makes every call.
template <class Shape>
class Ranking {
 public:
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kOwnBins = kBins / kThreads;
  using Scan = BlockScan<int, kThreads>;
  using Team = selection::Team<kThreads / WarpLanes::kCount, kOwnBins>;
  using OwnBins = Team::Bins;

  /// The bin of the last entry that is wanted.
  struct Boundary {
    int bin;
    int wanted;  ///< Of those in the bin.
    int count;
  };

  struct Shared {
    OwnBins bins[kThreads + 1];  ///< Zero between passes. Bin `kBins` takes what lies outside.
    Scan scans[2];
    Boundary boundary;
    int last_tie;
  };

  /// The block must pass a barrier before the first call.
  __device__ explicit Ranking(Shared& shared) : shared_(shared) { shared.bins[thread()] = {}; }

  /// One that `wanted` of the team's entries reach, and at most `slack` more, a digit at a time.
  __device__ Cutoff cutoff_for(auto& entries, int wanted, int slack, Team& team) {
    Merit highest = ~Merit{0};
#pragma unroll 1
    for (int shift = 32 - kDigitBits;; shift = max(shift - kDigitBits, 0)) {
      // The bins end at the highest merit in doubt. Any higher is outside, and lower ones wrap
      // round.
      const Merit first_bin = (highest >> shift) - (kBins - 1);
      int* const bins = &shared_.bins[0].values[0];
      entries.for_each_merit([&](Merit merit) {
        atomicAdd(bins + min((merit >> shift) - first_bin, Merit{kBins}), 1);
      });
      __syncthreads();
      const Boundary boundary = find_boundary(wanted, team);
      const Merit lowest = (first_bin + boundary.bin) << shift;
      if (boundary.count <= boundary.wanted + slack) return {lowest};
      if (shift == 0) {
        const int earlier =
            team.pooled_before(owner_of(boundary.bin) % WarpLanes::kCount, boundary.bin % kOwnBins);
        return {lowest, find_tie(entries, lowest, boundary.wanted - earlier)};
      }
      highest = lowest + ((1U << shift) - 1);
      wanted = boundary.wanted;
    }
  }

  /// Counts those that reach the cutoff, and calls `put(place, index)` for each if all have `room`.
  /// A barrier parts the first chunk's loads from the first `put`.
  template <int kBatch>
  __device__ int list(auto& entries, const Cutoff& cutoff, int room, const auto& put) {
    return number(
        entries, [&] { return entries.reaching(cutoff); },
        [&](const Marks& marks, int place) {
          if (place + marks.count() <= room) marks.for_each<kBatch>(place, put);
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

  /// Threads own the bins from the highest down, which is the order in which they are counted.
  __device__ static int owner_of(int bin) { return kThreads - 1 - bin / kOwnBins; }

  __device__ static int sum_of(const OwnBins& bins) {
    int sum = 0;
#pragma unroll
    for (const int count : bins.values) sum += count;
    return sum;
  }

  /// It also clears the bins.
  __device__ Boundary find_boundary(int wanted, Team& team) {
    const int place = kThreads - 1 - thread();
    OwnBins own = shared_.bins[place];
    shared_.bins[place] = {};
    if (team.is_alone()) {
      look_for_boundary(own, place, wanted - scan(sum_of(own)).before);
    } else {
      // Blocks trade slowly, so they first agree on a warp, and then pool only its bins.
      const auto [before, total] = team.over_warps(WarpLanes::sum(sum_of(own)));
      const bool has_boundary = before < wanted && wanted <= before + total;
      team.pool(own, has_boundary);
      if (has_boundary) {
        const int above = before + WarpLanes::running_sum(sum_of(own)) - sum_of(own);
        look_for_boundary(own, place, wanted - above);
      }
    }
    __syncthreads();
    return shared_.boundary;
  }

  /// `wanted` leaves out the entries in higher bins than these.
  __device__ void look_for_boundary(const OwnBins& own, int place, int wanted) {
    if (wanted <= 0 || wanted > sum_of(own)) return;
    Boundary boundary{};
#pragma unroll
    for (int i = kOwnBins - 1; i >= 0; --i) {
      if (wanted > 0) boundary = {i, wanted, own.values[i]};
      wanted -= own.values[i];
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

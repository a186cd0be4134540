// Finds the cutoff for some number of entries, and lists those that reach it.
#pragma once

#include <cstdint>

#include "cuda/indexer/block_scan.cuh"
#include "cuda/indexer/select/entries.cuh"

namespace octavo::gpu::selection {

/// The whole block makes every call.
class Ranking {
 public:
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  using Scan = BlockScan<int, kThreads>;
  using OwnBins = Pack<int, kBins / kThreads>;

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

  __device__ explicit Ranking(Shared& shared) : shared_(shared) {
    shared.bins[thread()] = {};
    __syncthreads();
  }

  /// One that `wanted` entries reach, and at most `slack` more. It takes a digit at a time.
  __device__ Cutoff cutoff_for(Entries& entries, int wanted, int slack) {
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
      const Boundary boundary = find_boundary(wanted);
      const Merit lowest = (first_bin + boundary.bin) << shift;
      if (boundary.count <= boundary.wanted + slack) return {lowest};
      if (shift == 0) return {lowest, find_tie(entries, lowest, boundary.wanted)};
      highest = lowest + ((1U << shift) - 1);
      wanted = boundary.wanted;
    }
  }

  /// Counts those that reach the cutoff, and calls `put(place, index)` for each if all have `room`.
  /// A barrier parts the first chunk's loads from the first `put`.
  __device__ int list(Entries& entries, const Cutoff& cutoff, int room, const auto& put) {
    return number(
        entries, [&] { return entries.reaching(cutoff); },
        [&](const Marks& marks, int place) {
          if (place + marks.count() <= room) marks.for_each(place, put);
        });
  }

 private:
  /// The two take turns, so that each one's barrier guards the other.
  __device__ Scan::Sums scan(int value) {
    turn_ ^= 1;
    return shared_.scans[turn_].of(value);
  }

  /// Calls `visit(marks, before)`, with the number of marks before these, and counts them all.
  __device__ int number(Entries& entries, const auto& mark, const auto& visit) {
    int count = 0;
    entries.mark_chunks(mark, [&](const Marks& marks) {
      const auto [before, total] = scan(marks.count());
      visit(marks, count + before);
      count += total;
    });
    return count;
  }

  /// Counts down from the highest bin, and clears them all.
  __device__ Boundary find_boundary(int wanted) {
    constexpr int kOwnBins = kBins / kThreads;
    const int place = kThreads - 1 - thread();
    const OwnBins own = shared_.bins[place];
    shared_.bins[place] = {};
    int sum = 0;
#pragma unroll
    for (const int count : own.values) sum += count;
    wanted -= scan(sum).before;
    if (wanted > 0 && wanted <= sum) {
      Boundary boundary{};
#pragma unroll
      for (int i = kOwnBins - 1; i >= 0; --i) {
        if (wanted > 0) boundary = {kOwnBins * place + i, wanted, own.values[i]};
        wanted -= own.values[i];
      }
      shared_.boundary = boundary;
    }
    __syncthreads();
    return shared_.boundary;
  }

  /// The index of the last of the first `wanted` entries with this merit.
  __device__ int find_tie(Entries& entries, Merit merit, int wanted) {
    number(
        entries, [&] { return entries.equal_to(merit); },
        [&](const Marks& marks, int before) {
          if (wanted <= before || wanted > before + marks.count()) return;
          marks.for_each(before + 1, [&](int nth, int index) {
            if (nth == wanted) shared_.last_tie = index;
          });
        });
    __syncthreads();
    return shared_.last_tie;
  }

  Shared& shared_;
  int turn_ = 0;
};

}  // namespace octavo::gpu::selection

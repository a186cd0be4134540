// The entries of a long row that may be among its best, and how a cluster's blocks pool them.
#pragma once

#include <cstdint>

#include "cuda/indexer/select/entries.cuh"
#include "cuda/ptx/barrier.cuh"
#include "plan/indexer/steps.hpp"

namespace octavo::gpu::selection {

inline constexpr int kMostCandidates = kChunk;

/// They lie in shared memory, in the order of their positions.
struct alignas(Quad) Candidates {
  Merit merits[kMostCandidates];
  int positions[kMostCandidates];
};

struct Tally {
  int candidates;
  int entries;  ///< With the padding between the blocks' parts.
};

/// It lies in shared memory. The whole cluster makes every call, and only sm90 has any.
class Pool {
 public:
  __device__ void init([[maybe_unused]] int blocks) {
#if __CUDA_ARCH__ >= 900
    if (thread() == 0) {
      ptx::init(&counted_, 1);
      ptx::init(&delivered_, 1);
      ptx::arrive_expecting(&counted_, blocks * static_cast<int>(sizeof(float4)));
    }
    ptx::publish_barriers(true);
#endif
  }

  /// Appends the other blocks' candidates to those of block 0, if all have room. Nothing is sent to
  /// a block that does not wait for it, so each may then leave.
  __device__ Tally join([[maybe_unused]] Candidates& own, int count, [[maybe_unused]] int rank,
                        [[maybe_unused]] int blocks) {
    Tally tally{count, count};
#if __CUDA_ARCH__ >= 900
    const int padded = round_up(count, 4);
    if (thread() < blocks) {
      ptx::send(&counts_[rank], bit_cast<float4>(int4{count, padded}), &counted_, thread());
    }
    if (const int i = count + thread(); i < min(padded, kMostCandidates)) own.merits[i] = kPadding;
    __syncthreads();
    ptx::wait(&counted_, 0, cuda::ptx::scope_cluster);
    tally = {};
    int place = 0;
#pragma unroll
    for (int block = 0; block < kMaxCluster; ++block) {
      if (block == rank) place = tally.entries;
      const int4 counts = block < blocks ? bit_cast<int4>(counts_[block]) : int4{};
      tally = {tally.candidates + counts.x, tally.entries + counts.y};
    }
    if (tally.entries > kMostCandidates) return tally;
    if (rank == 0) {
      constexpr int kEntryBytes = sizeof(Candidates) / kMostCandidates;
      if (thread() == 0) ptx::arrive_expecting(&delivered_, (tally.entries - padded) * kEntryBytes);
      ptx::wait(&delivered_, 0, cuda::ptx::scope_cluster);
    } else {
      for (int i = 4 * thread(); i < padded; i += 4 * kThreads) {
        deliver(&own.merits[i], place);
        deliver(&own.positions[i], place);
      }
    }
#endif
    return tally;
  }

 private:
  /// Copies four words to block 0, where they lie `offset` further on.
  __device__ void deliver(auto* words, int offset) {
    ptx::send(reinterpret_cast<float4*>(words + offset), *reinterpret_cast<float4*>(words),
              &delivered_, 0);
  }

  float4 counts_[kMaxCluster];
  ptx::Barrier counted_;
  ptx::Barrier delivered_;
};

}  // namespace octavo::gpu::selection

// The blocks of a cluster that share a row, and the sums that they take together.
//
// Each block sends its terms to all, itself included, and waits for all that it is sent. So no
// block reads another's memory, and each may leave as soon as it is done.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/warp.cuh"
#include "plan/target.hpp"

namespace octavo::gpu::selection {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasClusters = true;
#else
inline constexpr bool kHasClusters = false;
#endif

/// Every block makes the same calls, and passes a barrier of its own between two of a kind.
template <int kWarps, int kOwnBins>
class Team {
 public:
  using Bins = Pack<int, kOwnBins>;
  using Words = Pack<int, kMaxCluster>;  ///< One from each block.

  struct Shared {
    // A block can be one exchange ahead of another, so words take two places by turns.
    Words words[2][kWarps];
    Bins bins[kMaxCluster][WarpLanes::kCount];
    ptx::Barrier words_in[2];
    ptx::Barrier bins_in;
    int rank;  ///< Here, as registers are scarce.
    int size;

    /// The whole cluster calls this.
    __device__ void init(int own_rank, int blocks) {
      if constexpr (kHasClusters) {
        if (threadIdx.x == 0) {
          for (ptx::Barrier& each : words_in) ptx::init(&each, 1);
          ptx::init(&bins_in, 1);
          rank = own_rank;
          size = blocks;
        }
        ptx::publish_barriers(true);
      }
    }
  };

  struct Sums {
    int before;
    int total;
  };

  /// A block on its own.
  Team() = default;

  __device__ Team(Shared& shared, bool is_alone) : shared_(&shared), is_alone_(is_alone) {}

  __device__ bool is_alone() const { return !kHasClusters || is_alone_; }

  /// Each block has one value. `before` is over the blocks with lower ranks.
  __device__ Sums over_blocks(int value) {
    if (is_alone()) return {0, value};
    const int block = WarpLanes::index();
    const Words& words = exchange(value, 1)[0];
    const int own = block < shared_->size ? words.values[block] : 0;
    return {WarpLanes::sum(block < shared_->rank ? own : 0), WarpLanes::sum(own)};
  }

  /// Each warp has one value. `before` is over all blocks' lower warps, and `total` over this one's
  /// counterparts.
  __device__ Sums over_warps(int value) {
    // A lane adds up some blocks' values for one warp.
    constexpr int kOwnBlocks = kMaxCluster * kWarps / WarpLanes::kCount;
    const int source = WarpLanes::index() * kOwnBlocks / kMaxCluster;
    const int first = WarpLanes::index() * kOwnBlocks % kMaxCluster;
    const auto terms =
        reinterpret_cast<const Pack<int, kOwnBlocks>*>(exchange(value, kWarps))[WarpLanes::index()];
    int own = 0;
#pragma unroll
    for (int i = 0; i < kOwnBlocks; ++i) own += first + i < shared_->size ? terms.values[i] : 0;
    return {WarpLanes::sum(source < warp() ? own : 0), WarpLanes::sum(source == warp() ? own : 0)};
  }

  /// Adds the other blocks' bins to those of the one warp that `takes_part`.
  __device__ void pool(Bins& bins, bool takes_part) {
    const int lane = WarpLanes::index();
    const std::uint32_t lap = poolings_++ % 2;
    if (!takes_part) return;
    const int size = shared_->size;
    auto* const place = reinterpret_cast<float4*>(&shared_->bins[shared_->rank][lane]);
#pragma unroll 2
    for (int block = 0; block < size; ++block) {
#pragma unroll
      for (int i = 0; i < kOwnBins / 4; ++i) {
        ptx::send(place + i, bit_cast<Pack<float4, kOwnBins / 4>>(bins).values[i],
                  &shared_->bins_in, block);
      }
    }
    if (lane == 0) ptx::arrive_expecting(&shared_->bins_in, size * sizeof shared_->bins[0]);
    ptx::wait(&shared_->bins_in, lap, cuda::ptx::scope_cluster);
    bins = {};
#pragma unroll 2
    for (int block = 0; block < size; ++block) {
      const Bins theirs = shared_->bins[block][lane];
#pragma unroll
      for (int i = 0; i < kOwnBins; ++i) bins.values[i] += theirs.values[i];
    }
  }

  /// What the blocks with lower ranks had in one of the bins that `lane` pooled last.
  __device__ int pooled_before(int lane, int bin) const {
    if (is_alone()) return 0;
    const int block = WarpLanes::index();
    return WarpLanes::sum(block < shared_->rank ? shared_->bins[block][lane].values[bin] : 0);
  }

 private:
  __device__ static int warp() { return static_cast<int>(threadIdx.x / WarpLanes::kCount); }

  /// The values of each block's first `warps`.
  __device__ const Words* exchange(int value, int warps) {
    const std::uint32_t turn = exchanges_ % 2;
    ptx::Barrier* const arrived = &shared_->words_in[turn];
    if (warp() < warps && WarpLanes::index() < shared_->size) {
      ptx::send(&shared_->words[turn][warp()].values[shared_->rank], value, arrived,
                WarpLanes::index());
    }
    if (threadIdx.x == 0) ptx::arrive_expecting(arrived, shared_->size * warps * sizeof value);
    ptx::wait(arrived, exchanges_++ / 2 % 2, cuda::ptx::scope_cluster);
    return shared_->words[turn];
  }

  Shared* shared_ = nullptr;
  bool is_alone_ = true;
  std::uint32_t exchanges_ = 0;
  std::uint32_t poolings_ = 0;
};

}  // namespace octavo::gpu::selection

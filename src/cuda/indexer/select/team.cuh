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

  struct WarpSums {
    int before;   ///< Over all blocks' lower warps.
    int earlier;  ///< The same, but only over the blocks with lower ranks.
    int total;    ///< Over this warp's counterparts.
  };

  /// A block on its own.
  Team() = default;

  __device__ Team(Shared& shared, bool is_alone) : shared_(&shared), is_alone_(is_alone) {}

  __device__ bool is_alone() const { return !kHasClusters || is_alone_; }

  /// Each block has one value.
  __device__ int sum_over_blocks(int value) {
    if (is_alone()) return value;
    const int block = WarpLanes::index();
    // With one phase of the bins' barrier for each exchange, one count gives both parities.
    if (threadIdx.x == 0) ptx::arrive(&shared_->bins_in);
    const Words& words = exchange(value, 1)[0];
    return WarpLanes::sum(block < shared_->size ? words.values[block] : 0);
  }

  /// Each warp has one value.
  __device__ WarpSums over_warps(int value) {
    // A lane adds up some blocks' values for one warp.
    constexpr int kOwnBlocks = kMaxCluster * kWarps / WarpLanes::kCount;
    const int source = WarpLanes::index() * kOwnBlocks / kMaxCluster;
    const int first = WarpLanes::index() * kOwnBlocks % kMaxCluster;
    const auto terms =
        reinterpret_cast<const Pack<int, kOwnBlocks>*>(exchange(value, kWarps))[WarpLanes::index()];
    int all = 0;
    int earlier = 0;
#pragma unroll
    for (int i = 0; i < kOwnBlocks; ++i) {
      all += first + i < shared_->size ? terms.values[i] : 0;
      earlier += first + i < shared_->rank ? terms.values[i] : 0;
    }
    return {WarpLanes::sum(source < warp() ? all : 0),
            WarpLanes::sum(source < warp() ? earlier : 0),
            WarpLanes::sum(source == warp() ? all : 0)};
  }

  /// Follows each `over_warps`. Adds the other blocks' bins to those of the one warp that
  /// `takes_part`, and returns what the blocks with lower ranks had.
  __device__ Bins pool(Bins& bins, bool takes_part) {
    const int lane = WarpLanes::index();
    if (!takes_part) return {};
    const int size = shared_->size;
    auto* const place = reinterpret_cast<float4*>(&shared_->bins[shared_->rank][lane]);
#pragma unroll
    for (int block = 0; block < kMaxCluster; ++block) {
      if (block >= size) continue;
#pragma unroll
      for (int i = 0; i < kOwnBins / 4; ++i) {
        ptx::send(place + i, bit_cast<Pack<float4, kOwnBins / 4>>(bins).values[i],
                  &shared_->bins_in, block);
      }
    }
    if (lane == 0) ptx::arrive_expecting(&shared_->bins_in, size * sizeof shared_->bins[0]);
    ptx::wait(&shared_->bins_in, (exchanges_ - 1) % 2, cuda::ptx::scope_cluster);
    bins = {};
    Bins earlier{};
    const int rank = shared_->rank;
#pragma unroll 4  // More would spill.
    for (int block = 0; block < kMaxCluster; ++block) {
      if (block == rank) earlier = bins;
      const Bins theirs = block < size ? shared_->bins[block][lane] : Bins{};
#pragma unroll
      for (int i = 0; i < kOwnBins; ++i) bins.values[i] += theirs.values[i];
    }
    return earlier;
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
};

}  // namespace octavo::gpu::selection

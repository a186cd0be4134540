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
    // A block can be one exchange ahead of another, so words and barriers take two places by turns.
    Words words[2][kWarps];
    Bins bins[kMaxCluster][WarpLanes::kCount];
    ptx::Barrier arrivals[2];
    int rank;  ///< Here, as registers are scarce.
    int size;

    /// The whole cluster calls this.
    __device__ void init(int own_rank, int blocks) {
      if constexpr (kHasClusters) {
        if (threadIdx.x == 0) {
          for (ptx::Barrier& each : arrivals) ptx::init(&each, 1);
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

  /// Each block has one value. Only a team's first exchange may be this.
  __device__ int sum_over_blocks(int value) {
    if (is_alone()) return value;
    const int block = WarpLanes::index();
    const Words& words = trade(value, 1)[0];
    return WarpLanes::sum(block < shared_->size ? words.values[block] : 0);
  }

  /// Each warp has one value.
  __device__ WarpSums over_warps(int value) {
    // A lane adds up some blocks' values for one warp.
    constexpr int kOwnBlocks = kMaxCluster * kWarps / WarpLanes::kCount;
    const int source = WarpLanes::index() * kOwnBlocks / kMaxCluster;
    const int first = WarpLanes::index() * kOwnBlocks % kMaxCluster;
    const auto terms =
        reinterpret_cast<const Pack<int, kOwnBlocks>*>(trade(value, kWarps))[WarpLanes::index()];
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

  /// Adds the other blocks' bins to those of the one warp that `takes_part`, and returns what the
  /// blocks with lower ranks had. A barrier of the block must follow.
  __device__ Bins pool(Bins& bins, bool takes_part) {
    const int lane = WarpLanes::index();
    const std::uint32_t exchange = exchanges_++;
    if (!takes_part) return {};
    const int size = shared_->size;
    auto* const place = reinterpret_cast<float4*>(&shared_->bins[shared_->rank][lane]);
#pragma unroll
    for (int block = 0; block < kMaxCluster; ++block) {
      if (block >= size) continue;
#pragma unroll
      for (int i = 0; i < kOwnBins / 4; ++i) {
        ptx::send(place + i, bit_cast<Pack<float4, kOwnBins / 4>>(bins).values[i],
                  barrier_of(exchange), block);
      }
    }
    receive(exchange, lane == 0, sizeof shared_->bins[0]);
    bins = {};
    Bins earlier{};
    const int rank = shared_->rank;
#pragma unroll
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

  __device__ ptx::Barrier* barrier_of(std::uint32_t exchange) const {
    return &shared_->arrivals[exchange % 2];
  }

  /// Waits for so many bytes from each block. One of the callers `announces` them.
  __device__ void receive(std::uint32_t exchange, bool announces, int bytes) const {
    if (announces) ptx::arrive_expecting(barrier_of(exchange), shared_->size * bytes);
    ptx::wait(barrier_of(exchange), exchange / 2 % 2, cuda::ptx::scope_cluster);
  }

  /// The values of each block's first `warps`.
  __device__ const Words* trade(int value, int warps) {
    const std::uint32_t exchange = exchanges_++;
    // Trades are exchanges 0, 2, 4 and so on, or after a sum over blocks 0, 1, 3, 5 and so on.
    Words* const words = shared_->words[(exchange + 1) / 2 % 2];
    if (warp() < warps && WarpLanes::index() < shared_->size) {
      ptx::send(&words[warp()].values[shared_->rank], value, barrier_of(exchange),
                WarpLanes::index());
    }
    receive(exchange, threadIdx.x == 0, warps * static_cast<int>(sizeof value));
    return words;
  }

  Shared* shared_ = nullptr;
  bool is_alone_ = true;
  std::uint32_t exchanges_ = 0;
};

}  // namespace octavo::gpu::selection

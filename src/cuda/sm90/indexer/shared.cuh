// The shared memory through which a scoring block's loaders feed its consumers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/indexer/epilogue.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/sm90/pipeline/thread.cuh"

namespace octavo::gpu::scoring {

using plan::sm90::kWarpgroupSize;

inline constexpr int kConsumers = 2;
inline constexpr int kThreads = (kConsumers + 1) * kWarpgroupSize;
/// Enough to keep memory busy. More measure slower, as does any use of more shared memory.
inline constexpr int kStages = 6;
// A wait sees only a parity, so whoever waits on a stage must do so on every lap.
static_assert(kStages % kConsumers == 0);

/// A place in a ring of `kSize`.
template <int kSize>
struct Position {
  int index = 0;
  std::uint32_t lap = 0;

  __device__ void advance(int steps = 1) {
    index += steps;
    lap ^= index >= kSize ? 1 : 0;
    index -= index >= kSize ? kSize : 0;
  }
};

template <int kSize>
struct Barriers {
  ptx::Barrier full[kSize];
  ptx::Barrier empty[kSize];

  __device__ void init(int lane, int loaders, int consumers) {
    if (lane >= kSize) return;
    ptx::init(&full[lane], loaders);
    ptx::init(&empty[lane], consumers);
  }

  __device__ void wait_until_full(Position<kSize> at) { ptx::wait(&full[at.index], at.lap); }

  /// On the first lap that parity counts as complete.
  __device__ void wait_until_empty(Position<kSize> at) { ptx::wait(&empty[at.index], at.lap ^ 1); }
};

/// A *stage* holds a tile's keys and scales, and a *buffer* a job's queries and brief.
template <int kHeads, int kColumns>
struct Shared {
  static constexpr int kRows = kColumns / kHeads;
  using Jobs = Share<kThreads, kRows>;

  /// All else that the consumers need for a job, so that they never wait for global memory.
  struct Brief {
    Job job;  ///< The last has no tiles.
    Destination rows[kRows];
    float weights[kColumns];
  };

  // The first two are multiples of the swizzle's 1,024 bytes.
  std::byte queries[2][kColumns * kMostWidth];
  std::byte keys[kStages][kTileKeys * kMostWidth];
  float scales[kStages][kTileKeys];
  Brief briefs[2];
  Barriers<kStages> stages;
  Barriers<2> buffers;
  Jobs::Shared jobs;

  __device__ void init(int lane) {
    stages.init(lane, 1, kWarpgroupSize);
    buffers.init(lane, WarpLanes::kCount, kConsumers * kWarpgroupSize);
  }
};

}  // namespace octavo::gpu::scoring

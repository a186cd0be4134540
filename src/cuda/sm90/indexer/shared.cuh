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
inline constexpr int kConsumerThreads = kConsumers * kWarpgroupSize;
inline constexpr int kThreads = kConsumerThreads + kWarpgroupSize;
inline constexpr int kLinearHeads = 4;  ///< See linear_half.cuh.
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

/// How a block holds its groups. With `kSplit`, each consumer has half of a group's rows, and takes
/// every tile. Otherwise each has all of them, and takes every other tile.
template <int kGroupHeads, int kGroupRows, bool kSplit = false>
struct Layout {
  static constexpr int kHeads = kGroupHeads;
  static constexpr int kRows = kGroupRows;
  static constexpr bool kSplitsRelu = kSplit;
  /// A *band* is the rows whose heads are woven together, or else a single one.
  static constexpr int kBandRows = is_woven(kRows) ? kWovenRows : 1;
  static constexpr int kBandColumns = kBandRows * (kHeads + (kSplit ? kLinearHeads : 0));
  static constexpr int kColumns = kRows / kBandRows * kBandColumns;
};

/// One thread hands a value to others, once.
template <class Value>
class Handover {
 public:
  __device__ void init() { ptx::init(&given_, 1); }

  __device__ void give(const Value& value) {
    value_ = value;
    ptx::arrive(&given_);
  }

  __device__ Value take() {
    ptx::wait(&given_, 0);
    return value_;
  }

 private:
  Value value_;
  ptx::Barrier given_;
};

/// For each row of each consumer, the largest magnitude that each warp has of a linear half.
using Extremes = Pack<float, sm90::kWarpsPerGroup>[kConsumers][kWovenRows];

/// A *stage* holds a tile's keys and scales, and a *buffer* a job's queries and brief.
template <class L>
struct Shared {
  /// All else that the consumers need for a job, so that they never wait for global memory.
  struct Brief {
    Job job;  ///< The last has no tiles.
    Destination rows[L::kRows];
    float weights[L::kRows * L::kHeads];
  };

  // The first two are multiples of the swizzle's 1,024 bytes.
  std::byte queries[2][L::kColumns * kMostWidth];
  std::byte keys[kStages][kTileKeys * kMostWidth];
  float scales[kStages][kTileKeys];
  Brief briefs[2];
  Extremes extremes;
  Barriers<kStages> stages;
  Barriers<2> buffers;
  Stretch<kConsumerThreads, L::kRows>::Scan scan;
  ptx::Barrier prior_grid_ended;
  Handover<Job> opening;  ///< See start.cuh.
  Handover<Share<L::kRows>> rest;

  __device__ void init(int lane) {
    stages.init(lane, 1, L::kSplitsRelu ? kConsumerThreads : kWarpgroupSize);
    buffers.init(lane, WarpLanes::kCount, kConsumerThreads);
    if (lane > 0) return;
    ptx::init(&prior_grid_ended, 1);
    opening.init();
    rest.init();
  }
};

}  // namespace octavo::gpu::scoring

// The tiled MoE kernel's shared memory: a ring of stages, a queue of jobs, and the epilogue's room.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/moe/params.hpp"
#include "cuda/sm90/pipeline/thread.cuh"

namespace octavo::gpu::tiled {

using sm90::Thread;

template <int kIndex>
struct Tiling {
  static constexpr KernelShape kShape = kKernels[kIndex];
  static constexpr Format kFormat = kShape.operands.weights;
  static constexpr DType kTokenType = kShape.operands.tokens;
  static constexpr int kTokenBytes = kShape.operands.token_bytes();
  static constexpr bool kHasRecords = kShape.operands.description().has_records;
  static constexpr bool kPromotes = kTokenType == DType::fp8;
  static constexpr int kMostTokens = kShape.most_tokens;
};

inline constexpr int kMmaTiles = 2;  ///< A warpgroup has one in each half of the tile.

/// A consumer thread's share of the widest tile. A narrower one uses the first of each MMA tile's.
template <class T>
using Sums = float[kMmaTiles][T::kMostTokens / 2];

/// Which 16 of the tile's channels a warp has in one of its MMA tiles.
__device__ __forceinline__ int strip_of(const Thread& thread, int mma_tile) {
  return mma_tile * kConsumerWarps + thread.warp;
}

inline constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
inline constexpr int kGatherThreads = 2 * kWarpSize;
inline constexpr int kQueueSlots = 4;

/// Who loads a job's rows. TMA can if they lie together.
enum class Loader { tma, gatherers };  // NOLINT(performance-enum-size): see below.

/// One tile of a job, or all of one that combines. With padding it would be copied byte by byte.
struct Assignment : Job {
  int counter;
  int stages;
  Loader loader;
  Group rows;
};

inline constexpr int kWidestTile = 160;
inline constexpr int kStagedRows = kConsumerThreads / 4;

struct JobFactors {
  RowFactor rows[kWidestTile];
  float channel_scales[kChannels];
};

/// What follows the ring.
struct Shared {
  /// Hidden values. With this padding, neither their stores nor their loads share a bank.
  alignas(16) std::uint16_t staged[kStagedRows][kHalfChannels + 8];
  JobFactors factors[kQueueSlots];
  Assignment jobs[kQueueSlots];
  ptx::Barrier posted[kQueueSlots];
  ptx::Barrier done[kQueueSlots];
  ptx::Barrier freed[kQueueSlots];
  ptx::Barrier stages[kMostStages][2];  ///< Full and empty.

  __device__ static Shared& of(const Params& params, const Thread& thread) {
    return *thread.shared_at<Shared>(params.stages * params.stage.bytes);
  }

  /// One warp calls this, before `ptx::publish_barriers`.
  __device__ void init(int lane) {
    if (lane < kQueueSlots) {
      ptx::init(&posted[lane], 1);
      ptx::init(&done[lane], kConsumerThreads + kGatherThreads);
      ptx::init(&freed[lane], 1);
    }
    if (lane < kMostStages) {
      ptx::init(&stages[lane][0], 1 + kGatherThreads);
      ptx::init(&stages[lane][1], kConsumerThreads);
    }
  }
};

static_assert(sizeof(Shared) <= kFixedBytes);

/// A thread's position in the ring.
class Ring {
 public:
  __device__ Ring(const Params& params, const Thread& thread)
      : params_(params),
        first_stage_(thread.shared),
        first_barriers_(ptx::shared_address(Shared::of(params, thread).stages)) {}

  /// Addresses in shared memory.
  __device__ std::uint32_t tokens() const { return stage_; }
  __device__ std::uint32_t weights() const { return stage_ + params_.stage.weights_offset; }
  __device__ std::uint32_t weight_scales() const { return stage_ + params_.stage.scales_offset; }
  /// Of each 16 rows a consumer has two pairs, 8 apart. Those lie together, for one load.
  __device__ std::uint32_t token_scale(int row) const {
    return weight_scales() + 4 * (kStrips + ((row & ~14) | (row & 6) << 1 | (row & 8) >> 2));
  }

  __device__ ptx::Barrier* full() const { return ptx::shared_pointer<ptx::Barrier>(barriers_); }
  /// Every consumer thread arrives here once its wgmmas have retired and it has read its scales.
  __device__ ptx::Barrier* empty() const { return full() + 1; }

  __device__ void wait_until_landed() const { ptx::wait(full(), lap_); }

  /// `cp.async` wrote the tokens, and wgmma reads them through the other proxy.
  __device__ void wait_until_full() const {
    wait_until_landed();
    ptx::fence_async_proxy();
  }

  /// On the first lap, that parity counts as complete.
  __device__ void wait_until_empty() const { ptx::wait(empty(), lap_ ^ 1); }

  __device__ void advance() {
    constexpr int kPairBytes = 2 * sizeof(ptx::Barrier);
    barriers_ += kPairBytes;
    const bool wraps = barriers_ == first_barriers_ + params_.stages * kPairBytes;
    barriers_ = wraps ? first_barriers_ : barriers_;
    stage_ = wraps ? first_stage_ : stage_ + params_.stage.bytes;
    lap_ ^= wraps ? 1 : 0;
  }

 private:
  const Params& params_;
  std::uint32_t first_stage_;
  std::uint32_t first_barriers_;
  std::uint32_t stage_ = first_stage_;
  std::uint32_t barriers_ = first_barriers_;
  std::uint32_t lap_ = 0;
};

/// A thread's position in the queue. The scheduler posts a job, those who work on it finish it, and
/// the reporter then frees its slot.
class JobQueue {
 public:
  __device__ explicit JobQueue(Shared& shared) : shared_(shared) {}

  __device__ const Assignment& post(const Assignment& job) {
    ptx::wait(&shared_.freed[slot()], lap() ^ 1);
    const Assignment& posted = shared_.jobs[slot()] = job;
    ptx::arrive(&shared_.posted[slot()]);
    ++place_;
    return posted;
  }

  /// The job stays in shared memory, and occupies no registers.
  __device__ const Assignment& next() const {
    ptx::wait(&shared_.posted[slot()], lap());
    return shared_.jobs[slot()];
  }

  __device__ JobFactors& factors() const { return shared_.factors[slot()]; }

  __device__ void finish() {
    ptx::arrive(&shared_.done[slot()]);
    ++place_;
  }

  __device__ void wait_until_done() const { ptx::wait(&shared_.done[slot()], lap()); }

  __device__ void free() {
    ptx::arrive(&shared_.freed[slot()]);
    ++place_;
  }

 private:
  __device__ std::uint32_t slot() const { return place_ % kQueueSlots; }
  __device__ std::uint32_t lap() const { return place_ / kQueueSlots % 2; }

  Shared& shared_;
  std::uint32_t place_ = 0;
};

}  // namespace octavo::gpu::tiled

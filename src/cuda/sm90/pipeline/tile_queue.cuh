// The queue that carries tiles from the scheduler to the other roles, in both blocks of a pair.
//
//   scheduler:      push -> wait_until_wanted -> push ...
//   operand loader: pop -> want_next ...
//   the others:     pop ...
//
// No slot is ever released. The scheduler is at most two tiles ahead of the operand loader, and the
// ring holds that to as many stages ahead of the consumers, who wait for every other reader. So the
// queue is simply long enough.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/sm90/pipeline/thread.cuh"

namespace octavo::gpu::sm90 {

/// Block 0 of a cluster has its scheduler.
__device__ __forceinline__ int cluster_rank(const Ring& ring) {
  return static_cast<int>(blockIdx.x) & (ring.sharers - 1);
}

class TileQueue {
 public:
  static constexpr std::uint32_t kSlots = 16;

  __device__ TileQueue(const Ring& ring, const Thread& thread)
      : shared_(thread.shared_at<Shared>(ring.layout.queue_offset)) {}

  /// One thread calls this, before `ptx::publish_barriers`.
  __device__ void init() const {
    for (ptx::Barrier& barrier : shared_->filled) ptx::init(&barrier, 1);
    ptx::init(&shared_->wanted, 1);
    for (std::uint32_t& units : shared_->window_units) units = 0;
  }

  /// Where the block counts the units, before any role starts.
  __device__ std::uint32_t* window_units(plan::List list) const {
    return shared_->window_units + static_cast<int>(list) * kWarpSize;
  }

  /// One thread gives the next tile to block `rank`. A tile with no tokens is the last.
  __device__ void push(const plan::Tile& tile, int rank) const {
    ptx::Barrier* filled = &shared_->filled[place_ % kSlots];
    Slot& slot = shared_->slots[place_ % kSlots];
    if (rank == 0) {
      slot.tile = tile;
      ptx::arrive(filled);
      return;
    }
    ptx::arrive_at_peer_expecting(filled, rank, sizeof(Slot));
    const auto halves = bit_cast<Pack<float4, 2>>(Slot{tile});
    ptx::send(reinterpret_cast<float4*>(&slot), halves.values[0], filled, rank);
    ptx::send(reinterpret_cast<float4*>(&slot) + 1, halves.values[1], filled, rank);
  }

  /// Waits until the operand loader has nearly finished with the tile pushed last.
  __device__ void wait_until_wanted() { ptx::wait(&shared_->wanted, place_++ % 2); }

  /// Only in the scheduler's block.
  __device__ void want_next() const { ptx::arrive(&shared_->wanted); }

  /// The next tile. It stays in shared memory, and occupies no registers.
  __device__ const plan::Tile& pop() {
    ptx::wait(&shared_->filled[place_ % kSlots], place_ / kSlots % 2, cuda::ptx::scope_cluster);
    return shared_->slots[place_++ % kSlots].tile;
  }

 private:
  struct alignas(16) Slot {
    plan::Tile tile;
  };

  struct Shared {
    Slot slots[kSlots];
    ptx::Barrier filled[kSlots];
    ptx::Barrier wanted;
    std::uint32_t window_units[2 * kWarpSize];
  };
  static_assert(sizeof(Shared) <= kTileQueueBytes);

  Shared* shared_;
  std::uint32_t place_ = 0;
};

}  // namespace octavo::gpu::sm90

// The ring of stages that carries codes and scales from the producer to the consumers.
//
//   producer: wait_until_empty -> start copies -> their bytes complete `full`
//   consumer: wait_until_full  -> multiply     -> release arrives on `empty`
//
// Every thread keeps its own position in the ring, and all take the same steps.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/sm90/params.hpp"
#include "cuda/sm90/tiling.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class Pipeline {
 public:
  __device__ Pipeline(const Inputs& inputs, const Seat& seat)
      : layout_(inputs.layout),
        sharers_(T::kSwapped ? 1 : inputs.sharers),
        releases_(seat.lane < sharers_),
        first_stage_(seat.shared),
        first_slot_(first_stage_ + layout_.scales_offset),
        end_slot_(first_stage_ + layout_.barriers_offset),
        first_barriers_(end_slot_),
        end_barriers_(first_barriers_ + layout_.stages * kBarrierPairBytes),
        to_sharer_(sharers_ == 2
                       ? ptx::peer_address(seat.shared_at(0), seat.lane % 2) - first_stage_
                       : 0) {}

  /// One thread calls this, before `ptx::publish_barriers`.
  __device__ void init_barriers() const {
    for (int stage = 0; stage < layout_.stages; ++stage) {
      ptx::init(full() + 2 * stage, 2);  // The two producers.
      // In a pair each producer writes to both blocks, so it must hear from both blocks' consumers.
      ptx::init(empty() + 2 * stage, T::kConsumerWarps * sharers_);
    }
  }

  __device__ std::byte* tokens() const { return ptx::shared_pointer<std::byte>(stage_); }
  __device__ std::byte* weights() const {
    return ptx::shared_pointer<std::byte>(stage_ + T::kTokens * kBlockK);
  }

  /// The scales for the step this many after the current stage's first: tokens', then channels'.
  __device__ float* scales(int step) const { return ptx::shared_pointer<float>(slot_after(step)); }

  __device__ ptx::Barrier* full() const { return ptx::shared_pointer<ptx::Barrier>(barriers_); }
  __device__ ptx::Barrier* spare_barrier() const {
    return ptx::shared_pointer<ptx::Barrier>(end_barriers_);
  }

  __device__ void wait_until_full() const { ptx::wait(full(), lap_); }

  /// Waits for the previous lap's release. On the first lap that parity counts as complete.
  __device__ void wait_until_empty() const { ptx::wait(empty(), lap_ ^ 1); }

  /// Each consumer warp calls this once its wgmmas have retired and it has read its scales.
  /// Lane `i` tells block `i` of a pair.
  __device__ void release() const {
    __syncwarp();
    ptx::arrive_if(releases_, barriers_ + sizeof(ptx::Barrier) + to_sharer_);
  }

  __device__ void advance() {
    slot_ = slot_after(T::kStepsPerStage);
    barriers_ += kBarrierPairBytes;
    const bool wraps = barriers_ == end_barriers_;
    barriers_ = wraps ? first_barriers_ : barriers_;
    stage_ = wraps ? first_stage_ : stage_ + T::kStageBytes;
    lap_ ^= wraps ? 1 : 0;
  }

  /// The producer's last act. A block must outlive the releases that its peer sends it.
  __device__ void drain() {
    if (sharers_ == 1) return;
    for (int stage = 0; stage < layout_.stages; ++stage, advance()) wait_until_empty();
  }

 private:
  static constexpr std::uint32_t kBarrierPairBytes = 2 * sizeof(ptx::Barrier);

  __device__ ptx::Barrier* empty() const { return full() + 1; }

  __device__ std::uint32_t slot_after(int steps) const {
    const std::uint32_t slot = slot_ + steps * T::kSlotFloats * sizeof(float);
    return steps > 0 && slot >= end_slot_ ? slot - end_slot_ + first_slot_ : slot;
  }

  plan::SharedLayout layout_;
  int sharers_;  ///< Blocks that receive the same multicast.
  bool releases_;
  std::uint32_t first_stage_;
  std::uint32_t first_slot_;
  std::uint32_t end_slot_;
  std::uint32_t first_barriers_;
  std::uint32_t end_barriers_;
  std::uint32_t to_sharer_;

  // The position is kept as addresses: working them out from an index would delay every wgmma.
  std::uint32_t stage_ = first_stage_;
  std::uint32_t slot_ = first_slot_;
  std::uint32_t barriers_ = first_barriers_;
  std::uint32_t lap_ = 0;
};

}  // namespace octavo::gpu::sm90

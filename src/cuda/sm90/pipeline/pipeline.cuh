// The ring of stages that carries operands and scales from the loaders to the consumers.
//
//   loaders:   wait_until_empty -> start copies -> their bytes complete `full`
//   consumers: wait_until_full  -> multiply     -> release arrives on `empty`
//
// Every thread keeps its own position in the ring, and all take the same steps.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/pipeline/thread.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class Pipeline {
 public:
  __device__ Pipeline(const Ring& ring, const Thread& thread)
      : layout_(ring.layout),
        sharers_(T::kSplits ? 1 : ring.sharers),
        lane_(thread.lane),
        first_stage_(thread.shared),
        first_slot_(first_stage_ + layout_.slots_offset),
        end_slot_(first_stage_ + layout_.barriers_offset),
        first_barriers_(end_slot_),
        end_barriers_(first_barriers_ + layout_.stages * kBarrierPairBytes),
        to_peer_(sharers_ == 2 ? ptx::peer_address(thread.shared_at(0),
                                                   1 - static_cast<int>(blockIdx.x % 2)) -
                                     first_stage_
                               : 0) {}

  /// Every thread calls this, before `ptx::publish_barriers`. The warps share the work, which the
  /// first loads wait for.
  template <class ScaleLoader>
  __device__ void init(const Ring& ring, const Thread& thread) const {
    if (T::kSlotBytes > 0 && !ring.streams_scales) {
#pragma unroll 1
      for (std::uint32_t word = threadIdx.x; first_slot_ + 4 * word < end_slot_;
           word += T::kThreads) {
        *ptx::shared_pointer<std::uint32_t>(first_slot_ + 4 * word) = ScaleLoader::unit(word);
      }
    }
    __syncwarp();
    if (!ptx::elect_one()) return;
#pragma unroll 1
    for (int stage = thread.warp; stage < layout_.stages; stage += T::kThreads / kWarpSize) {
      // The operand loader, and the scale warp if it has a part in the stages.
      ptx::init(full() + 2 * stage, ring.streams_scales ? 1 + kWarpSize : 1);
      // In a pair each loader writes to both blocks, so it also hears from the peer's warps.
      ptx::init(empty() + 2 * stage, T::kConsumerWarps * (kWarpSize + sharers_ - 1));
    }
  }

  __device__ std::byte* tokens() const { return ptx::shared_pointer<std::byte>(stage_); }
  __device__ std::byte* weights() const {
    return ptx::shared_pointer<std::byte>(stage_ + T::kTokenBytes);
  }

  __device__ void* slot() const { return ptx::shared_pointer<std::byte>(slot_); }

  /// Floats from one token's scale to the next one's. They lie as TMA leaves them, except where
  /// tokens are always wgmma's columns, whose scales a thread reads in pairs.
  static constexpr int kTokenStride = T::kSwapped ? 1 : T::kStepsPerSlot;

  /// For the step this many after the stage's first, which must be in the same slot. The stride
  /// holds within each four tokens, and between tokens that are eight apart.
  __device__ float* token_scale(int token, int step) const {
    auto* first = static_cast<float*>(slot());
    if constexpr (T::kSwapped) return first + (step_ + step) * T::kTokens + token;
    // TMA's 32-byte swizzle, which puts eight tokens' scales in different banks.
    const int swizzle = kTokenStride == 8 ? token & 4 : 0;
    return first + ((token * kTokenStride + swizzle) ^ (step_ + step));
  }

  __device__ float* channel_scales(int step) const {
    return static_cast<float*>(slot()) + T::kStepsPerSlot * T::kTokenScaleCount +
           (step_ + step) * T::kChannelScaleCount;
  }

  __device__ ptx::Barrier* full() const { return ptx::shared_pointer<ptx::Barrier>(barriers_); }
  __device__ ptx::Barrier* spare_barrier() const {
    return ptx::shared_pointer<ptx::Barrier>(end_barriers_);
  }

  __device__ void wait_until_full() const {
    ptx::wait(full(), lap_);
    // Plain stores wrote the tokens, and wgmma reads them through the other proxy.
    if constexpr (T::kQuantizes && !T::kUsesMmaSync) ptx::fence_async_proxy();
  }

  /// Waits for the previous lap's release. On the first lap that parity counts as complete.
  __device__ void wait_until_empty() const { ptx::wait(empty(), lap_ ^ 1); }

  /// The same, before TMA overwrites what consumers have read with plain loads. Their release
  /// orders those reads only within the generic proxy.
  __device__ void wait_to_overwrite_reads() const {
    wait_until_empty();
    ptx::fence_async_proxy();
  }

  /// Each consumer warp calls this once its wgmmas have retired and it has read its scales.
  __device__ void release() const {
    // Every lane vouches for its own reads, which costs no more than one lane would.
    ptx::arrive(empty());
    // The peer overwrites only operands, all of which the warp's retired wgmmas have used.
    if constexpr (!T::kSplits) {
      ptx::arrive_at_peer_if(lane_ < sharers_ - 1, ptx::shared_address(empty()) + to_peer_);
    }
  }

  __device__ void advance() {
    if constexpr (T::kStagesPerSlot > 1) step_ = (step_ + T::kStepsPerStage) % T::kStepsPerSlot;
    if constexpr (T::kSlotBytes > 0) next_slot_if(step_ == 0);
    barriers_ += kBarrierPairBytes;
    const bool wraps = barriers_ == end_barriers_;
    barriers_ = wraps ? first_barriers_ : barriers_;
    stage_ =
        wraps ? first_stage_ : stage_ + (T::kHasRecords ? layout_.stage_bytes : T::kStageBytes);
    lap_ ^= wraps ? 1 : 0;
  }

  /// Between two tiles, all who use the slots call this, so that each tile starts a slot.
  __device__ void end_tile() {
    next_slot_if(step_ != 0);
    step_ = 0;
  }

  /// The operand loader's last act. A block must outlive the releases that its peer sends it.
  __device__ void drain() {
    if (sharers_ == 1) return;
    for (int stage = 0; stage < layout_.stages; ++stage, advance()) wait_until_empty();
  }

 private:
  static constexpr std::uint32_t kBarrierPairBytes = 2 * sizeof(ptx::Barrier);

  __device__ ptx::Barrier* empty() const { return full() + 1; }

  __device__ void next_slot_if(bool condition) {
    slot_ += condition ? T::kSlotBytes : 0;
    slot_ = slot_ == end_slot_ ? first_slot_ : slot_;
  }

  SharedLayout layout_;
  int sharers_;  ///< Blocks that receive the same multicast.
  int lane_;
  std::uint32_t first_stage_;
  std::uint32_t first_slot_;
  std::uint32_t end_slot_;
  std::uint32_t first_barriers_;
  std::uint32_t end_barriers_;
  std::uint32_t to_peer_;

  // The position is kept as addresses: working them out from an index would delay every wgmma.
  std::uint32_t stage_ = first_stage_;
  std::uint32_t slot_ = first_slot_;
  std::uint32_t step_ = 0;  ///< Within the slot.
  std::uint32_t barriers_ = first_barriers_;
  std::uint32_t lap_ = 0;
};

}  // namespace octavo::gpu::sm90

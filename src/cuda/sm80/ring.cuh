// A warp's way around the ring of stages. Every warp both loads and multiplies.
//
// In each round, a slice multiplies one block of K and starts to load a later one. A thread's loads
// for one block form a batch, which it commits even if it is empty, so that the counts agree.
#pragma once

#include <cstdint>

#include "cuda/ptx/async_load.cuh"
#include "cuda/sm80/tiling.cuh"

namespace octavo::gpu::sm80 {

/// A warp's two parts of a stage, as addresses in shared memory.
struct Stage {
  std::uint32_t tokens;  ///< Shared with its slice.
  std::uint32_t weights;
};

template <class T>
class Ring {
 public:
  __device__ Ring(const plan::sm80::Layout& layout, const Seat& seat, int blocks)
      : layout_(layout),
        blocks_(blocks),
        block_to_load_(seat.slice),
        end_(blocks + layout.lead + seat.slice) {
    const std::uint32_t start = ptx::shared_address(shared_memory<std::byte>());
    const std::uint32_t ring = start + layout.ring_offset;
    panel_ = start + seat.slice * T::kPanelBytes;
    first_ = {ring + seat.slice * T::kTokenBytes,
              ring + layout.split * T::kTokenBytes + seat.warp * T::kWeightBytes};
  }

  __device__ std::uint32_t panel() const { return panel_; }

  /// Where the next loads go.
  __device__ Stage to_fill() const { return stage_at(offset_); }
  __device__ int block_to_load() const { return block_to_load_; }
  __device__ bool has_block_to_load() const { return block_to_load_ < blocks_; }

  /// This round's. It is also the one to fill, unless a stage is kept idle.
  __device__ Stage oldest() const {
    return stage_at(T::kIdleStages > 0 ? after(offset_) : offset_);
  }
  __device__ bool has_block() const { return block_to_load_ - layout_.lead < blocks_; }

  /// Calls `load()` until the ring is full, and then `round()` for each round. A round starts when
  /// this thread's own loads into the oldest stage have landed. All slices have as many.
  __device__ void run(auto load, auto round) {
#pragma unroll 1
    for (int stage = 0; stage < layout_.in_flight; ++stage) {
      if (has_block_to_load()) load();
      advance();
    }
#pragma unroll 1
    do {
      ptx::wait_for_loads_but<plan::sm80::kMostStagesInFlight - 1>(layout_.in_flight - 1);
      round();
      advance();
    } while (block_to_load_ < end_);
  }

 private:
  __device__ Stage stage_at(int offset) const {
    return {first_.tokens + offset, first_.weights + offset};
  }

  __device__ int after(int offset) const {
    offset += layout_.stage_bytes;
    return offset < layout_.ring_bytes ? offset : 0;
  }

  __device__ void advance() {
    __syncwarp();  // Lets ptxas keep the counters in uniform registers.
    ptx::commit_loads();
    offset_ = after(offset_);
    block_to_load_ += layout_.split;
  }

  const plan::sm80::Layout& layout_;
  int blocks_;
  int block_to_load_;
  int end_;
  int offset_ = 0;
  std::uint32_t panel_;
  Stage first_;
};

}  // namespace octavo::gpu::sm80

// A warp's way around the ring of stages. Every warp both loads and multiplies.
//
// In each round, a slice multiplies one block of K and starts to load another. A thread's loads for
// one block form a batch, which it commits even if it is empty, so that the counts agree.
//
// Blocks are taken last first. Only the last can be short, so the rounds never have to ask.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/async_load.cuh"
#include "cuda/sm80/pipeline/thread_coords.cuh"

namespace octavo::gpu::sm80 {

/// A warp's two parts of a stage, as addresses in shared memory.
struct Stage {
  std::uint32_t tokens;  ///< Shared with its slice.
  std::uint32_t weights;
};

template <class T>
class Ring {
 public:
  __device__ Ring(const Layout& layout, const ThreadCoords& thread, int blocks)
      : layout_(layout),
        block_to_load_(blocks - 1 - thread.slice),
        end_(-1 - layout.lead - thread.slice),
        buffer_(thread.shared + thread.slice * T::kBufferBytes) {
    const std::uint32_t ring = thread.shared + layout.ring_offset;
    first_ = {ring + thread.slice * T::kTokenBytes,
              ring + layout.split * T::kTokenBytes + thread.warp * T::weight_bytes(layout)};
  }

  /// The slice's operand buffer.
  __device__ std::uint32_t buffer() const { return buffer_; }

  /// Where the next loads go.
  __device__ Stage to_fill() const { return stage_at(offset_); }
  __device__ int block_to_load() const { return block_to_load_; }
  __device__ bool has_block_to_load() const { return block_to_load_ >= 0; }

  /// This round's. It is also the one to fill, unless a stage is kept idle.
  __device__ Stage oldest() const {
    return stage_at(T::kIdleStages > 0 ? after(offset_) : offset_);
  }
  __device__ bool has_block() const { return block_to_load_ + layout_.lead >= 0; }

  __device__ void run(int row_bytes, auto load, auto round) {
    fill(row_bytes, load);
    go_round(round);
  }

  /// Calls `load(whole)` until the ring is full, with whether the block lies within a token's
  /// `row_bytes` as a constant.
  __device__ void fill(int row_bytes, auto load) {
#pragma unroll 1
    for (int stage = 0; stage < in_flight(); ++stage) {
      if (block_to_load_ == row_bytes / (T::kSegments * kTokenRowBytes)) {
        load(std::false_type{});
      } else if (has_block_to_load()) {
        load(std::true_type{});
      }
      advance();
    }
  }

  /// Calls `round()` for each round, once this thread's own loads into the oldest stage have
  /// landed. All slices have as many rounds.
  __device__ void go_round(auto round) {
#pragma unroll 1
    do {
      ptx::wait_for_loads_but<T::kMostInFlight - 1>(in_flight() - 1);
      round();
      advance();
    } while (block_to_load_ > end_);
  }

 private:
  __device__ int in_flight() const { return T::kMostInFlight > 1 ? layout_.in_flight : 1; }

  __device__ Stage stage_at(int offset) const {
    return {first_.tokens + offset, first_.weights + offset};
  }

  __device__ int after(int offset) const {
    offset += layout_.stage_bytes;
    return T::kMostInFlight + T::kIdleStages > 1 && offset < layout_.ring_bytes ? offset : 0;
  }

  __device__ void advance() {
    __syncwarp();  // Lets ptxas keep the counters in uniform registers.
    ptx::commit_loads();
    offset_ = after(offset_);
    block_to_load_ -= layout_.split;
  }

  const Layout& layout_;
  int block_to_load_;
  int end_;
  int offset_ = 0;
  std::uint32_t buffer_;
  Stage first_;
};

}  // namespace octavo::gpu::sm80

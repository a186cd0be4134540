// A block's tiles, of dense or grouped work. A group's are cut into pieces of the kernel's height.
#pragma once

#include "cuda/sm80/pipeline/thread_coords.cuh"
#include "plan/work_index.hpp"

namespace octavo::gpu::sm80 {

/// The first warp finds each tile. All state is in shared memory, so a mainloop has every register.
template <class T>
class TileScheduler {
 public:
  __device__ explicit TileScheduler(const Params& params) : params_(params) {
    if (threadIdx.x == 0) state() = {.next_unit = blockIdx.x};
  }

  /// False if there is no other tile. A barrier must part this from the block's last `tile()`.
  __device__ bool advance() const {
    if (threadIdx.x < kWarpSize) {
      __syncwarp();  // The first lane has written the state.
      const State next = after(state());
      __syncwarp();  // No lane still reads it.
      if (threadIdx.x == 0) state() = next;
    }
    __syncthreads();  // Every warp sees the new tile.
    return state().rest.tokens > 0;
  }

  __device__ plan::Tile tile() const {
    plan::Tile piece = state().rest;
    piece.tokens = min(piece.tokens, T::kTokens);
    return piece;
  }

 private:
  struct State {
    plan::Tile rest{};  ///< Of the schedule's tile, from this piece on.
    plan::Bookmark bookmark{};
    unsigned next_unit;
  };
  static_assert(sizeof(State) <= plan::sm80::kSchedulerBytes);

  __device__ State& state() const {
    return *reinterpret_cast<State*>(shared_memory<std::byte>() + params_.layout.scheduler_offset);
  }

  __device__ State after(State state) const {
    state.rest.first_token += T::kTokens;
    state.rest.tokens -= T::kTokens;
    // With row ids, a unit may be all padding.
    while (state.rest.tokens <= 0 && find_unit(state)) state.next_unit += gridDim.x;
    return state;
  }

  __device__ bool find_unit(State& state) const {
    const Schedule& schedule = params_.schedule;
    if (T::kWork == Work::either && !schedule.is_grouped) {
      const unsigned units = schedule.dense.units();
      if (state.next_unit >= units) return false;
      state.rest = schedule.dense.tile(static_cast<int>(state.next_unit));
      return true;
    }
    plan::UnitCursor<WarpLanes, plan::List::all> cursor(schedule.grouped, state.bookmark);
    if (!cursor.seek(state.next_unit)) return false;
    state.bookmark = cursor.bookmark();
    state.rest = schedule.grouped.tile<WarpLanes>(cursor.place_of(state.next_unit), 0);
    return true;
  }

  const Params& params_;
};

}  // namespace octavo::gpu::sm80

// The thread that sends a tile's results on their way while the next tile is multiplied.
//
//   a warpgroup:  wait_until_sent -> fill its panels -> hand_over
//   the courier:  wait for that   -> store them      -> let it know
//
// Sent in one burst, a tile's results hold up the loads for longer than the ring lasts. So the
// courier pauses between stores.
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/panels.cuh"
#include "cuda/sm90/params.hpp"

namespace octavo::gpu::sm90 {

/// The barriers between the warpgroups and the courier. Both sides pass them once for each tile.
template <class T>
class Handover {
 public:
  static constexpr int kWarpgroups = T::kConsumerWarps / plan::kWarpsPerGroup;

  __device__ Handover(const plan::SharedLayout& layout, const Seat& seat)
      : layout_(layout), seat_(seat) {}

  /// One thread calls this, before `ptx::publish_barriers`.
  __device__ void init_barriers() const {
    for (int warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup) {
      ptx::init(filled(warpgroup), plan::kWarpgroupSize);
      ptx::init(sent(warpgroup), 1);
    }
  }

  /// Before the first tile, that parity counts as complete.
  __device__ void wait_until_sent() const { ptx::wait(sent(seat_.warpgroup()), parity_ ^ 1); }

  __device__ void hand_over() {
    ptx::arrive(filled(seat_.warpgroup()));
    parity_ ^= 1;
  }

  /// The courier's side: calls `send` with each warpgroup in turn.
  __device__ void collect(auto send) {
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup) {
      ptx::wait(filled(warpgroup), parity_);
      ptx::fence_async_proxy();  // Plain stores filled the panels.
      send(warpgroup);
      ptx::commit_stores();
      ptx::wait_for_store_reads();
      ptx::arrive(sent(warpgroup));
    }
    parity_ ^= 1;
  }

 private:
  __device__ ptx::Barrier* filled(int warpgroup) const {
    return reinterpret_cast<ptx::Barrier*>(seat_.shared_at(layout_.handover_offset)) +
           2 * warpgroup;
  }
  __device__ ptx::Barrier* sent(int warpgroup) const { return filled(warpgroup) + 1; }

  const plan::SharedLayout& layout_;
  const Seat& seat_;
  std::uint32_t parity_ = 0;
};

template <class T>
class Courier {
 public:
  __device__ Courier(const PersistentParams& params, const Seat& seat)
      : params_(params),
        panels_(params.inputs.ring.layout, seat),
        handover_(params.inputs.ring.layout, seat) {}

  __device__ void send(const plan::Tile& tile) {
    handover_.collect([&](int warpgroup) {
#pragma unroll 1
      for (int i = 0; i < T::kSlabs * plan::kWarpsPerGroup; ++i) {
        const int row = warpgroup * T::kSlabs * kSlabRows + i * kWarpRows;
        if (row >= tile.tokens) break;
        const int warp = warpgroup * plan::kWarpsPerGroup + i % plan::kWarpsPerGroup;
        send_rows(tile, row, panels_.of(warp, i / plan::kWarpsPerGroup * T::kPanelsPerSlab));
        __nanosleep(params_.pause_ns);
      }
    });
  }

 private:
  /// One warp's rows of one slab.
  __device__ void send_rows(const plan::Tile& tile, int row, const std::byte* first_panel) const {
    const PanelOutput& output = params_.output;
#pragma unroll
    for (int i = 0; i < T::kPanelsPerSlab; ++i) {
      ptx::store_box(
          {&output.panels, tile.first_token + row, tile.first_channel + i * T::kPanelCols},
          first_panel + i * T::kPanelBytes, ptx::cache_policy(output.outgrows_l2));
    }
  }

  const PersistentParams& params_;
  Panels<T> panels_;
  Handover<T> handover_;
};

}  // namespace octavo::gpu::sm90

// The warp whose one thread sends a tile's results on their way while the next is multiplied.
//
// Sent in one burst, a tile's results hold up the loads for longer than the ring lasts. So it
// pauses between stores.
#pragma once

#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/epilogue/staging.cuh"
#include "cuda/sm90/pipeline/handover.cuh"

namespace octavo::gpu::sm90 {

/// A block's last tile has nothing to hide behind, so its consumers send it themselves.
__device__ __forceinline__ bool is_for_store_warp(const DenseParams& params,
                                                  const plan::Tile& tile) {
  return params.pause_ns > 0 && !tile.is_last;
}

template <class T>
class StoreWarp {
 public:
  __device__ StoreWarp(const DenseParams& params, const Thread& thread)
      : params_(params), thread_(thread) {}

  __device__ void send(const plan::Tile& tile) {
    if (!is_for_store_warp(params_, tile)) return;
#pragma unroll 1
    for (int warpgroup = 0; warpgroup < T::kConsumers; ++warpgroup) {
      const Handover handover = Handover::of_staging(params_.ring, thread_, warpgroup);
      handover.wait_until_full(round_);
      ptx::fence_async_proxy();  // Plain stores filled the buffers.
      send_share(tile, warpgroup);
      ptx::commit_stores();
      ptx::wait_for_store_reads();
      handover.release();
    }
    ++round_;
  }

 private:
  __device__ void send_share(const plan::Tile& tile, int warpgroup) const {
    const Staging<T> staging(params_.ring, thread_);
    const Output& output = params_.output;
#pragma unroll 1
    for (int part = 0; part < T::kMmaTiles * kWarpsPerGroup; ++part) {
      const int row = warpgroup * T::kMmaTiles * kMmaRows + part * kWarpRows;
      if (row >= tile.tokens) break;
      const std::byte* first = staging.of(warpgroup * kWarpsPerGroup + part % kWarpsPerGroup,
                                          part / kWarpsPerGroup * T::kSubtilesAcross);
#pragma unroll
      for (int i = 0; i < T::kSubtilesAcross; ++i) {
        ptx::store_box(
            {&output.boxes, tile.first_token + row, tile.first_channel + i * T::kSubtileCols},
            first + i * T::kBufferBytes, ptx::cache_policy(output.outgrows_l2));
      }
      __nanosleep(params_.pause_ns);
    }
  }

  const DenseParams& params_;
  const Thread& thread_;
  std::uint32_t round_ = 0;
};

}  // namespace octavo::gpu::sm90

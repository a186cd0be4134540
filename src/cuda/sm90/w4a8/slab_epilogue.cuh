// The persistent W4A8 kernels' epilogue. A warpgroup's 64 channels make one 128-byte line of each
// token's results. So its four panels serve as one, which TMA drains during the next mainloop.
#pragma once

#include <cstddef>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/swapped_epilogue.cuh"
#include "cuda/swizzle.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class SlabEpilogue {
 public:
  __device__ SlabEpilogue(const PanelOutput& output, const plan::SharedLayout& layout,
                          const Seat& seat)
      : output_(output), layout_(layout), seat_(seat) {}

  /// After this, each warp has its own panel to itself.
  __device__ void reclaim() const {
    ptx::wait_for_store_reads();
    wait_for_warpgroup();
  }

  __device__ void store(const plan::Tile& tile, const Sums<T>& sums) const {
    if (!output_.aligned_octets) {
      return SwappedEpilogue<T>(output_, layout_, seat_).store_by_quads(tile, sums[0]);
    }
    wait_for_warpgroup();  // No warp still reads its own panel.
    if (output_.matrix.dtype == DType::bf16) {
      store_by_tma<__nv_bfloat16>(tile, sums[0]);
    } else {
      store_by_tma<__half>(tile, sums[0]);
    }
  }

 private:
  __device__ void wait_for_warpgroup() const {
    ptx::wait_for_group<plan::kWarpgroupSize, T::kConsumerWarps / plan::kWarpsPerGroup>(
        seat_.warpgroup());
  }

  template <class Result>
  __device__ void store_by_tma(const plan::Tile& tile, const float* sums) const {
    constexpr int kLineBytes = kSlabRows * sizeof(Result);
    std::byte* lines =
        seat_.shared_at(layout_.panels_offset + seat_.warpgroup() * T::kTokens * kLineBytes);
    const int member = seat_.warp % plan::kWarpsPerGroup;
    const int lane = seat_.lane;
    std::byte* own = lines + place_of(lane / 16 * 8 + lane % 8, 2 * member + lane / 8 % 2);
#pragma unroll
    for (int first = 0; first < T::kTokens; first += plan::kSlabBoxTokens) {
#pragma unroll
      for (int token = first; token < first + plan::kSlabBoxTokens; token += kTurnTokens) {
        const auto pair = [&](int i) {
          return pack_pair<Result>(sums[token / 2 + 2 * i], sums[token / 2 + 2 * i + 1]);
        };
        ptx::store_matrices_transposed(own + token * kLineBytes,
                                       {pair(0), pair(1), pair(2), pair(3)});
      }
      ptx::fence_async_proxy();
      wait_for_warpgroup();
      if (member == 0 && ptx::elect_one()) {
        ptx::store_box(
            {&output_.panels, tile.first_token + first, tile.first_channel + seat_.slab_row<T>(0)},
            lines + first * kLineBytes, ptx::cache_policy(output_.outgrows_l2));
        ptx::commit_stores();
      }
    }
  }

  const PanelOutput& output_;
  const plan::SharedLayout& layout_;
  const Seat& seat_;
};

}  // namespace octavo::gpu::sm90

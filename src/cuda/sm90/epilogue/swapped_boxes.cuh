// The epilogue for a persistent kernel's swapped tiles. A warpgroup's 64 channels make one 128-byte
// line of each token's results. So its warps pool their buffers into boxes, which TMA drains during
// the next mainloop.
#pragma once

#include <cstddef>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/epilogue/swapped.cuh"
#include "cuda/swizzle.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class SwappedBoxEpilogue {
  static_assert(T::kTokens % kBoxTokens == 0);

 public:
  __device__ SwappedBoxEpilogue(const Params& params, const Thread& thread)
      : params_(params), thread_(thread) {}

  __device__ void store(const plan::Tile& tile, const Results<T>& results) const {
    if (!params_.output.aligned_octets) {
      return SwappedEpilogue<T>(params_, thread_).store_by_quads(tile, results[0]);
    }
    ptx::wait_for_store_reads();
    wait_for_warpgroup();  // TMA has read the last tile's boxes.
    if (params_.output.matrix.dtype == DType::bf16) {
      store_by_tma<__nv_bfloat16>(tile, results[0]);
    } else {
      store_by_tma<__half>(tile, results[0]);
    }
  }

 private:
  static constexpr int kBoxes = T::kTokens / kBoxTokens;
  static constexpr int kBuffers = T::kUsefulBuffers;

  __device__ void wait_for_warpgroup() const {
    ptx::wait_for_group<kWarpgroupSize, T::kConsumers>(thread_.warpgroup());
  }

  template <class Result>
  __device__ void store_by_tma(const plan::Tile& tile, const float* results) const {
    const Output& output = params_.output;
    const int member = thread_.warp % kWarpsPerGroup;
    const int lane = thread_.lane;
    std::byte* pool = Staging<T>(params_.ring, thread_).of(thread_.warp - member, 0);
    const auto own = place_of(lane / 16 * 8 + lane % 8, 2 * member + lane / 8 % 2);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      std::byte* lines = pool + box % kBuffers * kBoxTokens * kBankBytes;
#pragma unroll
      for (int token = 0; token < kBoxTokens; token += T::kSubtileCols) {
        const float* values = results + (box * kBoxTokens + token) / 2;
        const auto pair = [&](int i) {
          return pack_pair<Result>(values[2 * i], values[2 * i + 1]);
        };
        ptx::store_matrices_transposed(lines + own + token * kBankBytes,
                                       {pair(0), pair(1), pair(2), pair(3)});
      }
      ptx::fence_async_proxy();
      // The barrier also tells the others when the next box's buffer is free.
      const bool next_reuses = box + 1 < kBoxes && (box + 1) / kBuffers > 0;
      if (next_reuses) ptx::wait_for_store_reads<kBuffers - 2>();
      wait_for_warpgroup();
      if (member == 0 && ptx::elect_one()) {
        ptx::store_box({&output.boxes, tile.first_token + box * kBoxTokens,
                        tile.first_channel + thread_.mma_row<T>()},
                       lines, ptx::cache_policy(output.outgrows_l2));
        ptx::commit_stores();
      }
    }
  }

  const Params& params_;
  const Thread& thread_;
};

}  // namespace octavo::gpu::sm90

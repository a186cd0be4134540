// What both kinds of consumer do.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/indexer/shared.cuh"

namespace octavo::gpu::scoring {

/// Calls `score(buffer, tiles)` for each of the block's jobs, and then frees the buffer.
__device__ __forceinline__ void for_each_job(auto& shared, const auto& score) {
  for (Position<2> buffer;; buffer.advance()) {
    shared.buffers.wait_until_full(buffer);
    // The shuffle proves the count uniform, and with it the stages' addresses.
    const int tiles = WarpLanes::from(0, shared.briefs[buffer.index].job.tiles);
    if (tiles == 0) return;
    score(buffer.index, tiles);
    ptx::arrive(&shared.buffers.empty[buffer.index]);
  }
}

/// Starts one group of wgmmas, over the whole width.
__device__ __forceinline__ void start_multiplying(auto& products, ptx::WgmmaOperand codes,
                                                  ptx::WgmmaOperand heads) {
#pragma unroll
  for (int k = 0; k < kMostWidth; k += 32) ptx::wgmma_fp8(products, codes + k, heads + k, k > 0);
  ptx::wgmma_commit();
}

}  // namespace octavo::gpu::scoring

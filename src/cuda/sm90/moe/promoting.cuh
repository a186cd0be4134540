// The tiled MoE kernel's mainloop for FP8 by FP8. Each MMA tile's stage starts from zero, and is
// then scaled and promoted to fp32, while the other warpgroup has the tensor cores.
//
// Neither a second partial sum nor barriers that make the warpgroups take turns are any quicker.
#pragma once

#include <cstddef>

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/moe/widths.cuh"

namespace octavo::gpu::tiled {

template <class T>
class Promoting {
 public:
  /// Returns what the sums count.
  __device__ __forceinline__ static float multiply(const Params& /*params*/, const Product& product,
                                                   int rows, const Thread& thread, Ring& ring,
                                                   Sums<T>& sums) {
    with_width<T>(rows, [&]<int kCols> {
#pragma unroll 1
      for (int stages = product.stages; stages > 0; --stages, ring.advance()) {
        ring.wait_until_full();
#pragma unroll
        for (int mma_tile = 0; mma_tile < kMmaTiles; ++mma_tile) {
          add<kCols>(product, ring, thread, mma_tile, sums[mma_tile]);
        }
        ptx::arrive(ring.empty());
      }
    });
    return 1;
  }

 private:
  template <int kCols>
  __device__ __forceinline__ static void add(const Product& product, const Ring& ring,
                                             const Thread& thread, int mma_tile, float* sums) {
    const ptx::WgmmaOperand tokens(ptx::shared_pointer<std::byte>(ring.tokens()));
    const auto weights = ptx::WgmmaOperand(ptx::shared_pointer<std::byte>(ring.weights())) +
                         (mma_tile * kHalfChannels + thread.warpgroup() * kMmaRows) * kBankBytes;
    float partial[kCols / 2];
    ptx::wgmma_begin();
#pragma unroll
    for (int k = 0; k < kDepth; k += kMmaBytes)
      ptx::wgmma_fp8(partial, weights + k, tokens + k, k > 0);
    ptx::wgmma_commit();
    const float* scales = ptx::shared_pointer<float>(ring.weight_scales());
    const float scale = product.streams_scales ? scales[strip_of(thread, mma_tile)] : 1;
    ptx::wgmma_wait<0>(partial);
    const auto* pairs = ptx::shared_pointer<float2>(ring.token_scales() + 4 * thread.col());
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) {
      const float2 pair = pairs[i / 4 * 4];
      sums[i] = fmaf(partial[i], scale * (i % 2 == 0 ? pair.x : pair.y), sums[i]);
    }
  }
};

}  // namespace octavo::gpu::tiled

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
    const bool has_scales = product.streams_scales;
    with_width<T>(rows, [&]<int kCols> {
#pragma unroll 1
      for (int stages = product.stages; stages > 0; --stages, ring.advance()) {
        ring.wait_until_full();
#pragma unroll
        for (int mma_tile = 0; mma_tile < kMmaTiles; ++mma_tile) {
          add<kCols>(has_scales, ring, thread, mma_tile, sums[mma_tile]);
        }
        ptx::arrive(ring.empty());
      }
    });
    return 1;
  }

 private:
  /// A lane's, for `kTokenStep` columns.
  using Scales = Pack<float, 4>;

  template <int kCols>
  __device__ __forceinline__ static void add(bool has_scales, const Ring& ring,
                                             const Thread& thread, int mma_tile, float* sums) {
    constexpr int kSteps = kCols / kTokenStep;
    // These steps' scales are ready before the wgmmas retire. The widest tile has no room for all.
    constexpr int kEarly = kCols < T::kMostTokens ? kSteps : kSteps / 2;
    const ptx::WgmmaOperand tokens(ptx::shared_pointer<std::byte>(ring.tokens()));
    const auto weights = ptx::WgmmaOperand(ptx::shared_pointer<std::byte>(ring.weights())) +
                         (mma_tile * kHalfChannels + thread.warpgroup() * kMmaRows) * kBankBytes;
    float partial[kCols / 2];
    ptx::wgmma_begin();
#pragma unroll
    for (int k = 0; k < kDepth; k += kMmaBytes)
      ptx::wgmma_fp8(partial, weights + k, tokens + k, k > 0);
    ptx::wgmma_commit();
    __syncwarp();  // Keeps ptxas from hoisting scale loads between the wgmmas, which stalls them.

    const float* by_strip = ptx::shared_pointer<float>(ring.weight_scales());
    const float scale = has_scales ? by_strip[strip_of(thread, mma_tile)] : 1;
    Scales scales[kSteps];
    const auto load = [&](int step) {
      scales[step] = ptx::load_floats<Scales>(ring.token_scale(step * kTokenStep) +
                                              thread.lane % 4 * sizeof(Scales));
#pragma unroll
      for (int i = 0; i < 4; ++i) scales[step].values[i] *= scale;
    };
#pragma unroll
    for (int step = 0; step < kEarly; ++step) load(step);
    ptx::wgmma_wait<0>(partial);
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) {
      if (i % 8 == 0 && i / 8 + kEarly < kSteps) load(i / 8 + kEarly);
      sums[i] = fmaf(partial[i], scales[i / 8].values[i / 4 % 2 * 2 + i % 2], sums[i]);
    }
  }
};

}  // namespace octavo::gpu::tiled

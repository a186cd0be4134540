// The mainloop for integers that tensor cores read as they are. The sums run over the whole of K.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/pipeline/pipeline.cuh"

namespace octavo::gpu::sm90 {

template <class T>
__device__ __forceinline__ void multiply_exactly(Pipeline<T>& pipeline, int stages,
                                                 const Thread& thread, Sums<T>& sums) {
  static_assert(T::kMmaTiles == 1);
  ptx::clear(sums[0]);
  Pipeline<T> started = pipeline;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage, pipeline.advance()) {
    pipeline.wait_until_full();
    const ptx::WgmmaOperand tokens(pipeline.tokens());
    const auto weights = tokens + T::kTokenBytes;
    const auto rows = (T::kSwapped ? weights : tokens) + thread.mma_row<T>() * kBankBytes;
    const auto cols = T::kSwapped ? tokens : weights;
    ptx::wgmma_begin();
#pragma unroll
    for (int k = 0; k < kBankBytes; k += kMmaBytes) ptx::wgmma_int8(sums[0], rows + k, cols + k);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
    if (stage > 0) started.release();
    started = pipeline;
  }
  ptx::wgmma_wait<0>(sums[0]);
  started.release();
}

}  // namespace octavo::gpu::sm90

// MXFP4 and NVFP4 weights by bf16 tokens.
#include "cuda/sm90/kernels/dense.cuh"
#include "cuda/sm90/mainloop/record_decoder.cuh"

namespace octavo::gpu::sm90 {

template <>
void launch_kernel<Format::e2m1, DType::bf16>(int kernel, const DenseParams& params,
                                              const LaunchShape& shape, const Queue& queue) {
  launch_dense<Format::e2m1, DType::bf16, RecordDecodingProduct>(kernel, params, shape, queue);
}

}  // namespace octavo::gpu::sm90

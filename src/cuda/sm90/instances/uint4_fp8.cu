// INT4 weights by FP8 tokens.
#include "cuda/sm90/kernels/dense.cuh"
#include "cuda/sm90/mainloop/decoding_to_fp8.cuh"

namespace octavo::gpu::sm90 {

template <>
void launch_kernel<Format::uint4, DType::fp8>(int kernel, const DenseParams& params,
                                              const LaunchShape& shape, const Queue& queue) {
  launch_dense<Format::uint4, DType::fp8, Fp8RecordProduct>(kernel, params, shape, queue);
}

}  // namespace octavo::gpu::sm90

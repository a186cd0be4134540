// INT8 weights by bf16 tokens.
#include "cuda/sm90/kernels/dense.cuh"
#include "cuda/sm90/mainloop/byte_decoder.cuh"

namespace octavo::gpu::sm90 {

template <>
void launch_kernel<Format::int8, DType::bf16>(int kernel, const DenseParams& params,
                                              const LaunchShape& shape, const Queue& queue) {
  launch_dense<Format::int8, DType::bf16, ByteDecodingProduct>(kernel, params, shape, queue);
}

}  // namespace octavo::gpu::sm90

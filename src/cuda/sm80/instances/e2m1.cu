// MXFP4 and NVFP4 weights by unquantised tokens.
#include "cuda/sm80/kernels/matmul.cuh"

namespace octavo::gpu::sm80 {

template Launcher launch_kernel<Format::e2m1, DType::bf16>;
template Launcher launch_kernel<Format::e2m1, DType::fp16>;

}  // namespace octavo::gpu::sm80

// FP8 weights by FP8 tokens.
#include "cuda/sm80/kernels/matmul.cuh"

namespace octavo::gpu::sm80 {

template Launcher launch_kernel<Format::fp8, DType::fp8>;

}  // namespace octavo::gpu::sm80

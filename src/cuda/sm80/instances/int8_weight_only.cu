// INT8 weights by unquantised tokens.
#include "cuda/sm80/decode/int8.hpp"
#include "cuda/sm80/kernels/matmul.cuh"

namespace octavo::gpu::sm80 {

template Launcher launch_kernel<Format::int8, DType::bf16>;
template Launcher launch_kernel<Format::int8, DType::fp16>;

}  // namespace octavo::gpu::sm80

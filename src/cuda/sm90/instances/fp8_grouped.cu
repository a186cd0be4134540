// Stacks of FP8 weights by FP8 tokens.
#include "cuda/sm90/kernels/grouped.cuh"

namespace octavo::gpu::sm90 {

template <>
void launch_kernel<Format::fp8, DType::fp8>(int kernel, const GroupedParams& params,
                                            const LaunchShape& shape, const Queue& queue) {
  with_tiling<Format::fp8, DType::fp8, true>(kernel, [&]<class T>(T) {
    launch<grouped_matmul<T>>(params, shape, queue.device, queue.stream);
  });
}

}  // namespace octavo::gpu::sm90

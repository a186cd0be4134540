// FP8 experts by FP8 tokens.
#include "cuda/sm90/moe/kernel.cuh"
#include "cuda/sm90/moe/promoting.cuh"

namespace octavo::gpu::tiled {

template <>
void launch_kernel<0>(const Params& params, const LaunchShape& shape, const Queue& queue) {
  launch<tiled_moe<Tiling<0>, Promoting>>(params, shape, queue.device, queue.stream);
}

}  // namespace octavo::gpu::tiled

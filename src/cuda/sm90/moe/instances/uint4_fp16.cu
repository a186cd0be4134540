// INT4 experts by fp16 tokens.
#include "cuda/sm90/moe/decoding.cuh"
#include "cuda/sm90/moe/kernel.cuh"

namespace octavo::gpu::tiled {

template <>
void launch_kernel<2>(const Params& params, const LaunchShape& shape, const Queue& queue) {
  launch<tiled_moe<Tiling<2>, Decoding>>(params, shape, queue.device, queue.stream);
}

}  // namespace octavo::gpu::tiled

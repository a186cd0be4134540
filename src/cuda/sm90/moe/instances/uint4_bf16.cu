// INT4 experts by bf16 tokens.
#include "cuda/sm90/moe/decoding.cuh"
#include "cuda/sm90/moe/kernel.cuh"

namespace octavo::gpu::tiled {

template <>
void launch_kernel<1>(const Params& params, const LaunchShape& shape, const Queue& queue) {
  launch<tiled_moe<Tiling<1>, Decoding>>(params, shape, queue.device, queue.stream);
}

}  // namespace octavo::gpu::tiled

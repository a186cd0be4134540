// The dense kernels. Each block takes one tile, or several under a cap on SMs.
#include "cuda/ptx/grid.cuh"
#include "cuda/sm80/fp8_product.cuh"
#include "cuda/sm80/tile.cuh"
#include "cuda/sm80/w4a8_product.cuh"

namespace octavo::gpu::sm80 {
namespace {

template <class T, class Product, class Params>
__global__ void __maxnreg__(T::kRegisters) pipelined_matmul(const __grid_constant__ Params params) {
  ptx::wait_for_prior_grid();
  params.schedule.for_each_tile(
      static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x),
      [&](const plan::Tile& tile) { compute_tile<T, Product>(params, tile); });
}

}  // namespace

void launch_kernel(int kernel, const Fp8Params& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  with_tiling<plan::Format::fp8, false>(kernel, [&]<class T>(T) {
    launch<pipelined_matmul<T, Fp8Product<T>, Fp8Params>>(params, shape, device, stream);
  });
}

void launch_kernel(int kernel, const W4A8Params& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  with_tiling<plan::Format::w4a8, false>(kernel, [&]<class T>(T) {
    launch<pipelined_matmul<T, W4A8Product<T>, W4A8Params>>(params, shape, device, stream);
  });
}

}  // namespace octavo::gpu::sm80

// The dense kernels.
#include "cuda/ptx/grid.cuh"
#include "cuda/sm80/fp8_product.cuh"
#include "cuda/sm80/rescaling_product.cuh"
#include "cuda/sm80/tile.cuh"
#include "cuda/sm80/w4a8_product.cuh"

namespace octavo::gpu::sm80 {
namespace {

/// False, with nothing stored, if the tile's scales do not allow it.
template <class T>
__device__ __forceinline__ bool compute_by_rescaling(const Fp8Params& params, auto find_tile) {
  const Seat seat(T::kSliceWarps);
  const plan::Tile tile = find_tile();
  RescalingProduct<T> product(params.inputs, tile, seat);
  Sums<T, float> sums = {};
  if (__syncthreads_and(product.multiply(tile.end_block, sums) ? 1 : 0) == 0) return false;
  store<T>(product, sums, params, find_tile());
  return true;
}

template <class T, class Product, class Params>
__global__ void __maxnreg__(T::kRegisters) pipelined_matmul(const __grid_constant__ Params params) {
  ptx::wait_for_prior_grid();
  for (unsigned unit = blockIdx.x; unit < params.schedule.units(); unit += gridDim.x) {
    const auto find_tile = [&] { return params.schedule.tile(static_cast<int>(kept(unit))); };
    if constexpr (T::kRescales && kWidens) {  // FP8 tensor cores keep too few bits of a sum.
      if (compute_by_rescaling<T>(params, find_tile)) continue;
    }
    compute_tile<T, Product>(params, find_tile);
  }
}

}  // namespace

void launch_kernel(int kernel, const Fp8Params& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  with_tiling<Format::fp8, false>(kernel, [&]<class T>(T) {
    launch<pipelined_matmul<T, Fp8Product<T>, Fp8Params>>(params, shape, device, stream);
  });
}

void launch_kernel(int kernel, const W4A8Params& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  with_tiling<Format::qserve, false>(kernel, [&]<class T>(T) {
    launch<pipelined_matmul<T, W4A8Product<T>, W4A8Params>>(params, shape, device, stream);
  });
}

}  // namespace octavo::gpu::sm80

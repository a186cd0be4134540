// The grouped kernels. The blocks take turns at the schedule's tiles, in pieces of their own
// height.
#include "cuda/ptx/grid.cuh"
#include "cuda/sm80/fp8_product.cuh"
#include "cuda/sm80/tile.cuh"
#include "cuda/warp.cuh"
#include "plan/work_index.hpp"

namespace octavo::gpu::sm80 {
namespace {

template <class T>
__global__ void __maxnreg__(T::kRegisters)
    pipelined_grouped_matmul(const __grid_constant__ GroupedParams params) {
  ptx::wait_for_prior_grid();
  // Every warp finds the same tiles.
  plan::UnitCursor<WarpLanes, plan::List::all> cursor(params.schedule);
  for (unsigned unit = blockIdx.x; cursor.seek(unit); unit += gridDim.x) {
    plan::Tile piece = params.schedule.tile<WarpLanes>(cursor.place_of(unit), 0);
    for (int left = piece.tokens; left > 0; left -= T::kTokens) {
      piece.tokens = min(left, T::kTokens);
      compute_tile<T, Fp8Product<T>>(params, [&] { return piece; });
      piece.first_token += T::kTokens;
    }
  }
}

}  // namespace

void launch_kernel(int kernel, const GroupedParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  with_tiling<Format::fp8, true>(kernel, [&]<class T>(T) {
    launch<pipelined_grouped_matmul<T>>(params, shape, device, stream);
  });
}

}  // namespace octavo::gpu::sm80

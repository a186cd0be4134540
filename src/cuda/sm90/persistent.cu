// The kernel for many rows: one block an SM, each working through its share of the tiles.
#include "cuda/sm90/mainloop.cuh"
#include "cuda/sm90/panel_epilogue.cuh"
#include "cuda/sm90/roles.cuh"
#include "cuda/sm90/scale_producer.cuh"

namespace octavo::gpu::sm90 {
namespace {

template <class T>
__device__ __forceinline__ void consume(const PersistentParams& params, const Seat& seat) {
  Pipeline<T> pipeline(params.inputs.ring, seat);
  const PanelEpilogue<T> epilogue(params.output, params.inputs.ring.layout, seat);
  if (params.output.aligned_octets && threadIdx.x == 0) ptx::prefetch_map(&params.output.panels);
  ptx::wait_for_prior_grid();
  for_each_tile(params, [&](const plan::Tile& tile) {
    Sums<T> sums = {};
    multiply<T>(pipeline, tile.end_block - tile.first_block, seat, sums);
    epilogue.store(tile, sums);
  });
  Panels<T>::reclaim();
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kMaxResident)
    persistent_matmul(const __grid_constant__ PersistentParams params) {
  const Seat seat;
  if (threadIdx.x == 0) Pipeline<T>(params.inputs.ring, seat).init_barriers();
  ptx::publish_barriers(params.inputs.ring.sharers > 1);
  take_role<T>(
      params, seat, [&] { return ScaleProducer<T>(params.scales, params.inputs.ring, seat); },
      [&] { consume<T>(params, seat); });
}

}  // namespace

void launch_kernel(int kernel, const PersistentParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  with_tiling<plan::Format::fp8, plan::Family::persistent>(
      kernel, [&]<class T>(T) { launch<persistent_matmul<T>>(params, shape, device, stream); });
}

}  // namespace octavo::gpu::sm90

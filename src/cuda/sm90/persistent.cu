// The kernel for many rows: one block an SM, each working through its share of the tiles.
#include "cuda/sm90/courier.cuh"
#include "cuda/sm90/mainloop.cuh"
#include "cuda/sm90/panel_epilogue.cuh"
#include "cuda/sm90/roles.cuh"
#include "cuda/sm90/scale_producer.cuh"

namespace octavo::gpu::sm90 {
namespace {

/// A block's last tile has nothing to hide behind, so its warps send it themselves.
__device__ __forceinline__ bool is_for_courier(const PersistentParams& params,
                                               const plan::Tile& tile) {
  return params.pause_ns > 0 && !tile.is_last;
}

template <class T>
__device__ __forceinline__ void consume(const PersistentParams& params, const Seat& seat) {
  const Ring& ring = params.inputs.ring;
  Pipeline<T> pipeline(ring, seat);
  Handover<T> handover(ring.layout, seat);
  const PanelEpilogue<T> epilogue(params.output, ring.layout, seat);
  if (params.output.aligned_octets && threadIdx.x == 0) ptx::prefetch_map(&params.output.panels);
  ptx::wait_for_prior_grid();
  for_each_tile(params, [&](const plan::Tile& tile) {
    Sums<T> sums = {};
    multiply<T>(pipeline, tile.end_block - tile.first_block, seat, sums);
    handover.wait_until_sent();
    epilogue.store(tile, sums, is_for_courier(params, tile));
    if (is_for_courier(params, tile)) handover.hand_over();
    __syncwarp();  // Or ptxas takes the ring out of uniform registers.
  });
  Panels<T>::reclaim();
}

template <class T>
__device__ __forceinline__ void deliver(const PersistentParams& params, const Seat& seat) {
  Courier<T> courier(params, seat);
  for_each_tile(params, [&](const plan::Tile& tile) {
    if (is_for_courier(params, tile)) courier.send(tile);
  });
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kMaxResident)
    persistent_matmul(const __grid_constant__ PersistentParams params) {
  const Seat seat;
  const Ring& ring = params.inputs.ring;
  Pipeline<T>(ring, seat).init_barriers(seat);
  if (threadIdx.x == T::kThreads - 1) Handover<T>(ring.layout, seat).init_barriers();
  ptx::publish_barriers(ring.sharers > 1);
  take_role<T>(
      params, seat,
      [&] { return ScaleProducer<T>(params.scales, params.token_scales.get(), ring, seat); },
      [&] { consume<T>(params, seat); }, [&] { deliver<T>(params, seat); });
}

}  // namespace

void launch_kernel(int kernel, const PersistentParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  with_tiling<plan::Format::fp8, plan::Family::persistent>(
      kernel, [&]<class T>(T) { launch<persistent_matmul<T>>(params, shape, device, stream); });
}

}  // namespace octavo::gpu::sm90

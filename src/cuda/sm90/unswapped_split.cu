// The kernel for a middling number of rows. Tiles small enough to give every SM one would wait for
// L2 and shared memory. So it takes the persistent kernel's, and a cluster shares each one's K
// range.
#include "cuda/sm90/cluster_sums.cuh"
#include "cuda/sm90/mainloop.cuh"
#include "cuda/sm90/panel_epilogue.cuh"
#include "cuda/sm90/roles.cuh"
#include "cuda/sm90/scale_producer.cuh"

namespace octavo::gpu::sm90 {
namespace {

template <class T>
__device__ __forceinline__ void consume(const UnswappedSplitParams& params, const Seat& seat) {
  static_assert(T::kSlabs == 1);
  const Ring& ring = params.inputs.ring;
  const plan::Tile tile = params.schedule.tile(static_cast<int>(blockIdx.x));
  Pipeline<T> pipeline(ring, seat);
  if (params.output.aligned_octets && threadIdx.x == 0) ptx::prefetch_map(&params.output.panels);
  ptx::wait_for_prior_grid();
  Sums<T> sums = {};
  multiply<T>(pipeline, tile.end_block - tile.first_block, seat, sums);
  const Turns turns = ClusterSums<T>(params.schedule.split(), ring, seat).add_up(sums[0]);
  ptx::wait_for_group<T::kConsumerWarps * kWarpSize, 1>(0);  // The panels overwrite the ring.
  PanelEpilogue<T>(params.output, ring.layout, seat).store(tile, sums, false, turns);
  Panels<T>::reclaim();
}

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kMaxResident)
    unswapped_split_matmul(const __grid_constant__ UnswappedSplitParams params) {
  const Seat seat;
  const Ring& ring = params.inputs.ring;
  Pipeline<T>(ring, seat).init_barriers(seat);
  if (threadIdx.x == 0) ClusterSums<T>(params.schedule.split(), ring, seat).init_barrier();
  ptx::publish_barriers(params.schedule.split().value() > 1);
  take_role<T>(
      params, seat,
      [&] { return ScaleProducer<T>(params.scales, params.token_scales.get(), ring, seat); },
      [&] { consume<T>(params, seat); });
}

}  // namespace

void launch_kernel(int kernel, const UnswappedSplitParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  with_tiling<plan::Format::fp8, plan::Family::split_k>(kernel, [&]<class T>(T) {
    if constexpr (!T::kSwapped) launch<unswapped_split_matmul<T>>(params, shape, device, stream);
  });
}

}  // namespace octavo::gpu::sm90

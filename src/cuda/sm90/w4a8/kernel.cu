// The W4A8 kernels: the FP8 kernels' schedules, ring and code producer, with other consumers.
#include <concepts>

#include "cuda/sm90/cluster_sums.cuh"
#include "cuda/sm90/roles.cuh"
#include "cuda/sm90/swapped_epilogue.cuh"
#include "cuda/sm90/w4a8/factors.cuh"
#include "cuda/sm90/w4a8/group_producer.cuh"
#include "cuda/sm90/w4a8/lone_token.cuh"
#include "cuda/sm90/w4a8/mainloop.cuh"
#include "cuda/sm90/w4a8/narrow_mainloop.cuh"
#include "cuda/sm90/w4a8/slab_epilogue.cuh"

namespace octavo::gpu::sm90 {
namespace {

template <class T>
__device__ __forceinline__ void consume(const W4A8PersistentParams& params, const Seat& seat) {
  const Ring& ring = params.inputs.ring;
  Pipeline<T> pipeline(ring, seat);
  const Factors<T> factors(params.problem, ring.layout, seat);
  const SlabEpilogue<T> epilogue(params.output, ring.layout, seat);
  if (params.output.aligned_octets && threadIdx.x == 0) ptx::prefetch_map(&params.output.panels);
  ptx::wait_for_prior_grid();
  for_each_tile(params, [&](const plan::Tile& tile) {
    const auto raw = factors.fetch(tile);
    IntSums<T> sums;
    multiply(pipeline, tile.end_block - tile.first_block, seat, sums);
    epilogue.reclaim();
    factors.convert(raw);
    Sums<T> results;
    factors.apply(sums, results);
    epilogue.store(tile, results);
  });
  Panels<T>::reclaim();
}

template <class T, std::derived_from<W4A8SplitKParams> Params>
__device__ __forceinline__ void consume(const Params& params, const Seat& seat) {
  const Ring& ring = params.inputs.ring;
  Pipeline<T> pipeline(ring, seat);
  const Factors<T> factors(params.problem, ring.layout, seat);
  const plan::Tile tile = params.schedule.tile(static_cast<int>(blockIdx.x));
  factors.prefetch(tile);
  ptx::wait_for_prior_grid();
  const auto raw = [&] {
    if constexpr (T::kQuantizes) {
      const auto [scale, sum] = LoneToken<T>(params, seat).quantize(tile);
      return factors.fetch(tile, scale, sum);
    } else {
      return factors.fetch(tile);
    }
  }();
  IntSums<T> sums;
  if constexpr (T::kUsesMmaSync) {
    NarrowProduct<T>(seat).multiply(pipeline, tile.end_block - tile.first_block, sums);
  } else {
    multiply(pipeline, tile.end_block - tile.first_block, seat, sums);
  }
  factors.convert(raw);
  const Turns turns = ClusterSums<T>(params.schedule.split(), ring, seat).add_up(sums);
  if (turns.bits == 0) return;
  Sums<T> results = {};
  factors.apply(sums, results, turns);
  SwappedEpilogue<T>(params.output, ring.layout, seat).store(tile, results, turns);
}

template <class T, class Params>
__global__ void __launch_bounds__(T::kThreads, T::kMaxResident)
    w4a8_matmul(const __grid_constant__ Params params) {
  const Seat seat;
  const Ring& ring = params.inputs.ring;
  Pipeline<T>(ring, seat).init_barriers(seat);
  bool clustered = ring.sharers > 1;
  if constexpr (T::kSplits) {
    if (threadIdx.x == 0) ClusterSums<T>(params.schedule.split(), ring, seat).init_barrier();
    clustered = params.schedule.split().value() > 1;
  }
  ptx::publish_barriers(clustered);
  take_role<T>(
      params, seat, [&] { return GroupProducer<T>(params.problem.b, ring, seat); },
      [&] { consume<T>(params, seat); });
}

template <plan::Family kFamily, class Params>
void launch_family(int kernel, const Params& params, const auto&... rest) {
  with_tiling<plan::Format::w4a8, kFamily>(
      kernel, [&]<class T>(T) { launch<w4a8_matmul<T, Params>>(params, rest...); });
}

}  // namespace

void launch_kernel(int kernel, const W4A8PersistentParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  launch_family<plan::Family::persistent>(kernel, params, shape, device, stream);
}

void launch_kernel(int kernel, const W4A8SplitKParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  launch_family<plan::Family::split_k>(kernel, params, shape, device, stream);
}

void launch_kernel(int /*kernel*/, const W4A8QuantizingParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  using T = Quantizing<plan::Format::w4a8>;
  launch<w4a8_matmul<T, W4A8QuantizingParams>>(params, shape, device, stream);
}

}  // namespace octavo::gpu::sm90

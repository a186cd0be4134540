// The kernel for few rows, where reading the weights is all that takes time. Channels take
// wgmma's 64-row side and tokens its narrow side, and a cluster shares each tile's K range so that
// every SM has something to read.
#include "cuda/sm90/cluster_epilogue.cuh"
#include "cuda/sm90/mainloop.cuh"
#include "cuda/sm90/quantizing_producer.cuh"
#include "cuda/sm90/roles.cuh"
#include "cuda/sm90/scale_producer.cuh"

namespace octavo::gpu::sm90 {
namespace {

/// The bias is needed last, when nothing is left to hide a trip to memory.
template <class T>
__device__ __forceinline__ void prefetch_bias(const ConstMatrix& bias, const plan::Tile& tile) {
  const int channel = tile.first_channel + static_cast<int>(threadIdx.x);
  if (threadIdx.x < T::kChannels && channel < bias.cols) {
    ptx::prefetch_to_l2(address_of(bias, 0, channel));
  }
}

struct QuantizingTiling : Quantizing<plan::Format::fp8> {
  static constexpr int kMaxResident = 4;  // Its producer needs more registers.
};

template <class T, class Params>
__device__ __forceinline__ auto second_producer(const Params& params, const Seat& seat) {
  if constexpr (T::kQuantizes) {
    return QuantizingProducer<T>(params, seat);
  } else {
    return ScaleProducer<T>(params.scales, nullptr, params.inputs.ring, seat);
  }
}

template <class T, class Params>
__global__ void __launch_bounds__(T::kThreads, T::kMaxResident)
    split_k_matmul(const __grid_constant__ Params params) {
  const Seat seat;
  const plan::Tile tile = params.schedule.tile(static_cast<int>(blockIdx.x));
  const ClusterEpilogue<T> epilogue(params, tile, seat);
  Pipeline<T> pipeline(params.inputs.ring, seat);
  pipeline.init_barriers(seat);
  if (threadIdx.x == 0) epilogue.init_barrier();
  ptx::publish_barriers(params.schedule.split().value() > 1);

  take_role<T>(
      params, seat, [&] { return second_producer<T>(params, seat); },
      [&] {
        prefetch_bias<T>(params.output.bias, tile);
        ptx::wait_for_prior_grid();
        Sums<T> sums = {};
        multiply<T>(pipeline, tile.end_block - tile.first_block, seat, sums);
        epilogue.store(sums);
      });
}

}  // namespace

void launch_kernel(int kernel, const SplitKParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  with_tiling<plan::Format::fp8, plan::Family::split_k>(kernel, [&]<class T>(T) {
    if constexpr (T::kSwapped) {
      launch<split_k_matmul<T, SplitKParams>>(params, shape, device, stream);
    }
  });
}

void launch_kernel(int /*kernel*/, const QuantizingParams& params, const LaunchShape& shape,
                   const DeviceScope& device, void* stream) {
  launch<split_k_matmul<QuantizingTiling, QuantizingParams>>(params, shape, device, stream);
}

}  // namespace octavo::gpu::sm90

// Asks CUDA how many clusters fit. That differs between cards of one model, and under MPS.
#include "cuda/runtime/device.hpp"
#include "plan/gpu.hpp"

namespace octavo::gpu {
namespace {

/// It is never launched.
__global__ void stand_in() {}

}  // namespace

ClusterCapacity query_clusters(const DeviceScope& /*device*/, int shared_bytes) {
  const int whole_sm = shared_bytes - plan::kReservedBytesPerBlock;
  check(cudaFuncSetAttribute(stand_in, cudaFuncAttributeMaxDynamicSharedMemorySize, whole_sm),
        "raising a kernel's shared memory limit");
  ClusterCapacity capacity{};
  for (unsigned size = 1; size <= capacity.size(); ++size) {
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {.x = size, .y = 1, .z = 1};
    const cudaLaunchConfig_t config{.gridDim = dim3(size),
                                    .blockDim = dim3(plan::kWarpSize),
                                    .dynamicSmemBytes = static_cast<std::size_t>(whole_sm),
                                    .stream = nullptr,
                                    .attrs = &cluster,
                                    .numAttrs = 1};
    // A partition too small for the cluster is an error to CUDA, and room for none to the planner.
    if (cudaOccupancyMaxActiveClusters(&capacity.at(size - 1), stand_in, &config) != cudaSuccess) {
      cudaGetLastError();
    }
  }
  return capacity;
}

}  // namespace octavo::gpu

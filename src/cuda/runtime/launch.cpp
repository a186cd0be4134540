#include "cuda/runtime/launch.hpp"

namespace octavo::gpu {

// Threads may race to get here; each does the same thing.
Kernel::State Kernel::prepare(int device_index) const {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, function_), "loading a kernel");
  int shared_limit = 0;
  check(
      cudaDeviceGetAttribute(&shared_limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device_index),
      "querying a device");
  check(cudaFuncSetAttribute(function_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             shared_limit - static_cast<int>(attributes.sharedSizeBytes)),
        "raising a kernel's shared memory limit");
  // Code compiled for an earlier architecture has no wait in it, whichever device runs it.
  return attributes.ptxVersion >= 90 ? State::overlapping : State::serial;
}

void Kernel::launch(const void* params, const LaunchShape& shape, const DeviceScope& device,
                    void* stream) {
  std::atomic<State>& state = states_.at(device.index());
  if (state == State::unprepared) state = prepare(device.index());

  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (shape.overlaps && state == State::overlapping) {
    cudaLaunchAttribute& overlap = attributes.at(count++);
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster > 1) {
    cudaLaunchAttribute& cluster = attributes.at(count++);
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {.x = static_cast<unsigned>(shape.cluster), .y = 1, .z = 1};
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(shape.blocks),
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(shape.shared_bytes),
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  void* argument = const_cast<void*>(params);  // CUDA only copies it.
  check(cudaLaunchKernelExC(&config, function_, &argument), "launching a kernel");
}

}  // namespace octavo::gpu

#include "cuda/runtime/device.hpp"

#include <cuda.h>

#include <algorithm>
#include <string>
#include <vector>

#include "cuda/backend.hpp"
#include "octavo/error.hpp"

namespace octavo::gpu {
namespace {

int attribute(cudaDeviceAttr which, int device_index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device_index), "querying a device");
  return value;
}

std::vector<DeviceInfo> query_devices() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "looking for devices");
  std::vector<DeviceInfo> devices(std::min(count, kMaxDevices));
  for (int index = 0; DeviceInfo& device : devices) {
    device.architecture = 10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
                          attribute(cudaDevAttrComputeCapabilityMinor, index);
    device.sm_count = attribute(cudaDevAttrMultiProcessorCount, index++);
  }
  return devices;
}

bool thread_has_context() {
  static const auto get_current =
      reinterpret_cast<decltype(&cuCtxGetCurrent)>(driver_function("cuCtxGetCurrent"));
  CUcontext context = nullptr;
  return get_current(&context) == CUDA_SUCCESS && context != nullptr;
}

}  // namespace

bool is_built() { return true; }

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // The exception reports it; left set, it would fail the caller's next check.
  throw DeviceError(std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(status));
}

void* driver_function(const char* name) {
  constexpr unsigned kAbiVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kAbiVersion, cudaEnableDefault),
        "loading the driver");
  if (function == nullptr) throw DeviceError(std::string("the CUDA driver lacks ") + name);
  return function;
}

DeviceInfo device_info(int device_index) {
  static const std::vector<DeviceInfo> devices = query_devices();
  if (device_index < 0 || device_index >= std::ssize(devices)) {
    throw InvalidArgument("context.device_index: expected one of " +
                          std::to_string(devices.size()) + " devices, got index " +
                          std::to_string(device_index));
  }
  return devices[device_index];
}

DeviceScope::DeviceScope(int device_index) : index_(device_index) {
  check(cudaGetDevice(&previous_), "reading the current device");
  // A new thread has a current device but no context yet, and driver functions need one.
  if (previous_ != index_ || !thread_has_context()) {
    check(cudaSetDevice(index_), "selecting the device");
  }
}

DeviceScope::~DeviceScope() {
  if (previous_ != index_) cudaSetDevice(previous_);
}

}  // namespace octavo::gpu

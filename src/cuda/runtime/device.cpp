#include "cuda/runtime/device.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <string>
#include <utility>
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

struct Device {
  int architecture = 0;
  Target target;
};

std::vector<Device> query_devices() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "looking for devices");
  std::vector<Device> devices(std::min(count, kMaxDevices));
  for (int index = 0; auto& [architecture, target] : devices) {
    const auto real = [&](cudaDeviceAttr which) {
      return static_cast<float>(attribute(which, index));
    };
    architecture = 10 * attribute(cudaDevAttrComputeCapabilityMajor, index) +
                   attribute(cudaDevAttrComputeCapabilityMinor, index);
    target.sm_count = attribute(cudaDevAttrMultiProcessorCount, index);
    target.shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, index);
    // Clocks come in kHz and the bus in bits, which it moves twice a cycle.
    target.memory_bytes =
        real(cudaDevAttrMemoryClockRate) / 1000 * 2 * real(cudaDevAttrGlobalMemoryBusWidth) / 8;
    target.clock_mhz = real(cudaDevAttrClockRate) / 1000;
    ++index;
  }
  return devices;
}

const Device& device_at(int index) {
  static const std::vector<Device> devices = query_devices();
  if (index < 0 || index >= std::ssize(devices)) {
    throw InvalidArgument("context.device_index: expected one of " +
                          std::to_string(devices.size()) + " devices, got index " +
                          std::to_string(index));
  }
  return devices[index];
}

struct ContextFunctions {
  decltype(&cuCtxGetCurrent) get = OCTAVO_DRIVER_FUNCTION(cuCtxGetCurrent);
  decltype(&cuCtxSetCurrent) set = OCTAVO_DRIVER_FUNCTION(cuCtxSetCurrent);
  decltype(&cuDevicePrimaryCtxGetState) state = OCTAVO_DRIVER_FUNCTION(cuDevicePrimaryCtxGetState);

  bool is_in_use(int device_index) const {
    unsigned flags = 0;
    int active = 0;
    return state(device_index, &flags, &active) == CUDA_SUCCESS && active != 0;
  }
};

const ContextFunctions& contexts() {
  static const ContextFunctions functions;
  return functions;
}

}  // namespace

bool is_built() { return true; }

bool has_driver() {
  static const bool found = dlopen("libcuda.so.1", RTLD_LAZY) != nullptr;
  return found;
}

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

int architecture_of(int device_index) { return device_at(device_index).architecture; }

Target target_of(int device_index, bool with_clusters) {
  Target target = device_at(device_index).target;
  if (!with_clusters) return target;
  static std::array<std::pair<std::once_flag, ClusterCapacity>, kMaxDevices> known;
  auto& entry = known.at(device_index);
  std::call_once(entry.first, [&] {
    entry.second = query_clusters(DeviceScope(device_index), target.shared_bytes);
  });
  target.clusters = entry.second;
  return target;
}

bool is_capturing(const Context& context) {
  const DeviceScope device(context.device_index);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(context.stream), &status),
        "querying a stream");
  return status != cudaStreamCaptureStatusNone;
}

void copy_to_host(std::span<std::byte> host, const void* device, const Context& context) {
  const DeviceScope scope(context.device_index);
  auto* stream = static_cast<cudaStream_t>(context.stream);
  check(cudaMemcpyAsync(host.data(), device, host.size(), cudaMemcpyDefault, stream),
        "reading the groups");
  check(cudaStreamSynchronize(stream), "reading the groups");
}

DeviceScope::DeviceScope(int device_index) : index_(device_index) {
  check(cudaGetDevice(&previous_index_), "reading the current device");
  contexts().get(&previous_context_);
  // A new thread has a current device but no context yet, and driver functions need one.
  if (previous_index_ != index_ || previous_context_ == nullptr) {
    check(cudaSetDevice(index_), "selecting the device");
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has already loaded the functions.
DeviceScope::~DeviceScope() {
  // Selecting a device that the process has never used would take memory on it for a context.
  if (previous_index_ != index_ && contexts().is_in_use(previous_index_)) {
    cudaSetDevice(previous_index_);
  }
  if (previous_index_ != index_ || previous_context_ == nullptr) contexts().set(previous_context_);
}

}  // namespace octavo::gpu

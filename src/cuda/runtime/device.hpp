// Errors, driver functions and the current device.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "plan/target.hpp"

namespace octavo::gpu {

inline constexpr int kMaxDevices = 64;

/// Throws `DeviceError` unless `status` is success.
void check(cudaError_t status, const char* action);

/// The driver is never linked, so that the library loads on machines without one.
void* driver_function(const char* name);

#define OCTAVO_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&(name))>(driver_function(#name))

/// Makes a device current for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device_index);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  int index() const { return index_; }

 private:
  int index_;
  int previous_index_ = 0;
  CUcontext previous_context_ = nullptr;
};

ClusterCapacity query_clusters(const DeviceScope& device, int shared_bytes);

}  // namespace octavo::gpu

// The one place where kernels are launched.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "cuda/runtime/device.hpp"

namespace octavo::gpu {

struct LaunchShape {
  int blocks = 0;
  int threads = 0;
  int cluster = 1;
  int shared_bytes = 0;
  /// Start while the preceding kernel ends (programmatic dependent launch). Every kernel calls
  /// `ptx::wait_for_prior_grid` before it touches an operand, other than constant weights.
  bool overlaps = true;
};

/// A kernel, with what its first launch on each device found out.
class Kernel {
 public:
  explicit Kernel(const void* function) : function_(function) {}

  void launch(const void* params, const LaunchShape& shape, const DeviceScope& device,
              void* stream);

 private:
  enum class State : std::uint8_t { unprepared, serial, overlapping };

  State prepare(int device_index) const;

  const void* function_;
  std::array<std::atomic<State>, kMaxDevices> states_{};
};

template <auto kFunction, class Params>
void launch(const Params& params, const LaunchShape& shape, const DeviceScope& device,
            void* stream) {
  void (*const function)(Params) = kFunction;
  static Kernel kernel(reinterpret_cast<const void*>(function));
  kernel.launch(&params, shape, device, stream);
}

}  // namespace octavo::gpu

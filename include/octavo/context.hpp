// Where an operation runs.
#pragma once

#include <cstdint>

namespace octavo {

enum class DeviceKind : std::uint8_t { cpu, cuda };

/// The device that holds every operand of a call. The default is the CPU.
struct Context {
  DeviceKind kind = DeviceKind::cpu;
  int device_index = 0;
  void* stream = nullptr;  ///< A `cudaStream_t`. Work is queued on it and never waited for.

  static constexpr Context cuda(int device_index = 0, void* stream = nullptr) {
    return {.kind = DeviceKind::cuda, .device_index = device_index, .stream = stream};
  }
};

}  // namespace octavo

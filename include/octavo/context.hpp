// Where an operation runs.
#pragma once

#include <cstdint>
#include <functional>

namespace octavo {

enum class DeviceKind : std::uint8_t { cpu, cuda };

/// Lends a program's own threads to calls on the CPU. Results do not depend on how many there are.
class Executor {
 public:
  virtual ~Executor() = default;

  /// The most threads that are worth asking for.
  virtual int threads() const = 0;

  /// Calls `work` on at least one thread and at most `count`, and returns when all have finished.
  /// Those that come share the work between them. It throws nothing.
  virtual void run(int count, const std::function<void()>& work) = 0;
};

/// The device that holds every operand of a call. The default is the CPU.
struct Context {
  DeviceKind kind = DeviceKind::cpu;
  int device_index = 0;
  void* stream = nullptr;        ///< A `cudaStream_t`. Work is queued on it and never waited for.
  Executor* executor = nullptr;  ///< Null for Octavo's own pool, which has a thread a processor.

  static constexpr Context cpu(Executor& executor) { return {.executor = &executor}; }

  static constexpr Context cuda(int device_index = 0, void* stream = nullptr) {
    return {.kind = DeviceKind::cuda, .device_index = device_index, .stream = stream};
  }
};

}  // namespace octavo

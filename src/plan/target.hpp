// The device that will do the work.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace octavo {

enum class Backend : std::uint8_t { reference, cpu, sm80, sm90 };
inline constexpr std::array kBackendNames = {"reference", "cpu", "sm80", "sm90"};

/// Each includes those before it.
enum class CpuIsa : std::uint8_t { portable, avx2, avx512, avx512_bf16, amx };
inline constexpr std::array kCpuIsaNames = {"portable", "avx2", "avx512", "avx512_bf16", "amx"};

inline const char* name_of(Backend backend) {
  return kBackendNames.at(static_cast<std::size_t>(backend));
}

inline const char* name_of(CpuIsa isa) { return kCpuIsaNames.at(static_cast<std::size_t>(isa)); }

inline constexpr int kMaxCluster = 8;  ///< The largest that every device with clusters can launch.

/// For each size of cluster from 1 up, how many such clusters run at once with a block to an SM.
/// A cluster lies within one GPC, so some sizes leave SMs idle.
using ClusterCapacity = std::array<int, kMaxCluster>;

struct Target {
  Backend backend = Backend::reference;
  int sm_count = 0;
  int shared_bytes = 0;    ///< In each SM.
  float memory_bytes = 0;  ///< The memory's rated bandwidth, each microsecond.
  float clock_mhz = 0;     ///< The SMs' highest.
  ClusterCapacity clusters{};
  CpuIsa isa = CpuIsa::portable;

  /// A cap of 0 means all.
  int usable_sms(int max_sms) const {
    return max_sms > 0 && max_sms < sm_count ? max_sms : sm_count;
  }

  /// A block that asks for this much shared memory has no second one like it on its SM. Blocks that
  /// start during the preceding kernel would otherwise crowd onto the first SMs to come free.
  int bytes_to_be_alone() const { return shared_bytes / 2; }

  bool operator==(const Target&) const = default;
};

/// An H100 80GB HBM3, for planning with no device at hand.
inline constexpr Target kH100{.backend = Backend::sm90,
                              .sm_count = 132,
                              .shared_bytes = 228 * 1024,
                              .memory_bytes = 3.352e6F,
                              .clock_mhz = 1980,
                              .clusters = {132, 66, 39, 30, 22, 17, 15, 15}};

inline bool is_gpu(Backend backend) { return backend == Backend::sm80 || backend == Backend::sm90; }

}  // namespace octavo

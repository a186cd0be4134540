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

struct Target {
  Backend backend = Backend::reference;
  int sm_count = 0;
  int shared_bytes = 0;  ///< In each SM.
  CpuIsa isa = CpuIsa::portable;
};

inline constexpr Target kH100{
    .backend = Backend::sm90, .sm_count = 132, .shared_bytes = 228 * 1024};

inline bool is_gpu(Backend backend) { return backend == Backend::sm80 || backend == Backend::sm90; }

}  // namespace octavo

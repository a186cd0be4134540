// Predicated stores to global memory. From plain C++, a branch would also skip the work that makes
// the value, and the compiler could not interleave that with other work.
#pragma once

#include <cstdint>

namespace octavo::gpu::ptx {

__device__ __forceinline__ void store_if(bool condition, void* global, std::uint32_t bits) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(condition ? 1 : 0),
      "l"(global), "r"(bits));
}

__device__ __forceinline__ void store_if(bool condition, void* global, std::uint16_t bits) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(condition ? 1 : 0),
      "l"(global), "h"(bits));
}

}  // namespace octavo::gpu::ptx

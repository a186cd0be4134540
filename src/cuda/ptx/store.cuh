// Predicated stores to global memory. For an `if`, the compiler would branch round their addresses.
#pragma once

#include <cstdint>

namespace octavo::gpu::ptx {

__device__ __forceinline__ void store_word_if(bool condition, void* global, std::uint32_t word) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(condition ? 1 : 0),
      "l"(global), "r"(word));
}

/// Stores the word's low half.
__device__ __forceinline__ void store_halfword_if(bool condition, void* global,
                                                  std::uint32_t word) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b16 [%1], %2; }" ::"r"(condition ? 1 : 0),
      "l"(global), "r"(word));
}

}  // namespace octavo::gpu::ptx

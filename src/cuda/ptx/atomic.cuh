// Atomics on global memory that need sm90.
#pragma once

namespace octavo::gpu::ptx {

/// Stores `wanted` if the word holds `expected`. Returns what it held.
__device__ __forceinline__ ulonglong2 compare_and_swap(ulonglong2* word, ulonglong2 expected,
                                                       ulonglong2 wanted) {
  asm volatile(
      "{ .reg .b128 seen, wanted; mov.b128 seen, {%0, %1}; mov.b128 wanted, {%2, %3}; "
      "atom.cas.b128 seen, [%4], seen, wanted; mov.b128 {%0, %1}, seen; }"
      : "+l"(expected.x), "+l"(expected.y)
      : "l"(wanted.x), "l"(wanted.y), "l"(word)
      : "memory");
  return expected;
}

}  // namespace octavo::gpu::ptx

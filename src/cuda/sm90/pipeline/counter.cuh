// A counter in global memory that nobody has to clear beforehand.
//
// Workspace may hold anything, and a launch to clear it would cost microseconds. So a counter in
// use carries a 96-bit signature: the first to find it missing starts the count, and the last to
// count erases it. Leftover bytes match it by a chance of 2^-96.
#pragma once

#include <cstdint>

#include "cuda/ptx/atomic.cuh"
#include "cuda/sm90/params.hpp"

namespace octavo::gpu::sm90 {

class Counter {
 public:
  __device__ Counter(void* counters, int index)
      : word_(static_cast<ulonglong2*>(counters) + index) {}

  /// Each user calls this once, before it first counts.
  __device__ void open() const {
    const ulonglong2 fresh{kLow, kHigh};
    // Guessing at an erased counter saves a second trip whenever workspace is reused.
    const ulonglong2 seen = ptx::compare_and_swap(word_, {}, fresh);
    const bool was_erased = (seen.x | seen.y) == 0;
    const bool was_open = seen.x >> 32 == kLow >> 32 && seen.y == kHigh;
    if (!was_erased && !was_open) ptx::compare_and_swap(word_, seen, fresh);
  }

  /// Returns how many counted earlier, out of the `total` that will.
  __device__ int count(int total) const {
    const int earlier = atomicAdd(reinterpret_cast<int*>(word_), 1);
    if (earlier == total - 1) *word_ = {};
    return earlier;
  }

 private:
  static_assert(sizeof(ulonglong2) == kCounterBytes);
  static constexpr std::uint64_t kLow = 0x6C1F'93D7'0000'0000;  // The count is in the low 32 bits.
  static constexpr std::uint64_t kHigh = 0xB54A'E2C8'7D03'F169;

  ulonglong2* word_;
};

}  // namespace octavo::gpu::sm90

// A thread's own asynchronous copies from global to shared memory, on sm80 and later.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/shared.cuh"

namespace octavo::gpu::ptx {

__device__ __forceinline__ void load_word(std::uint32_t shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(global) : "memory");
}

__device__ __forceinline__ void load_two_words(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

__device__ __forceinline__ void load_word(void* shared, const void* global) {
  load_word(shared_address(shared), global);
}

/// An addition that the compiler cannot turn into a register pair for each multiple of the stride.
__device__ __forceinline__ const std::byte* step(const std::byte* address, std::int64_t stride) {
  asm("add.s64 %0, %0, %1;" : "+l"(address) : "l"(stride));
  return address;
}

inline constexpr int kChunkBytes = 16;

__device__ __forceinline__ void load_chunk(std::uint32_t shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared), "l"(global) : "memory");
}

/// Reads only the first `bytes`, and fills the rest with zeros. That takes four more instructions.
__device__ __forceinline__ void load_chunk(std::uint32_t shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(bytes)
               : "memory");
}

/// Also brings the rest of the chunk's 128-byte line to L2, for a load that will follow.
__device__ __forceinline__ void load_chunk_and_line(std::uint32_t shared, const void* global) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(shared), "l"(global)
               : "memory");
}

/// A plain load of 16 bytes that pass through once, and so should be the first to leave the caches.
template <class Chunk>
__device__ __forceinline__ Chunk load_once(const void* global) {
  static_assert(sizeof(Chunk) == kChunkBytes);
  Chunk chunk;
  asm volatile("ld.global.cs.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(chunk.values[0]), "=r"(chunk.values[1]), "=r"(chunk.values[2]),
                 "=r"(chunk.values[3])
               : "l"(global)
               : "memory");
  return chunk;
}

/// Closes a batch of this thread's loads, which may be empty.
__device__ __forceinline__ void commit_loads() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

/// Waits for all but this thread's latest `batches`. The instruction takes only a constant.
template <int kMost, int kLeast = 0>
__device__ __forceinline__ void wait_for_loads_but(int batches) {
  if (kLeast == kMost || batches == kLeast) {
    asm volatile("cp.async.wait_group %0;" ::"n"(kLeast) : "memory");
  } else if constexpr (kLeast < kMost) {
    wait_for_loads_but<kMost, kLeast + 1>(batches);
  }
}

}  // namespace octavo::gpu::ptx

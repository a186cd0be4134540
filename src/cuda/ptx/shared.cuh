// Shared-memory addresses, loads and stores. From `peer_address` on, they need sm90.
#pragma once

#include <cstdint>

namespace octavo::gpu::ptx {

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T>
__device__ __forceinline__ T* shared_pointer(std::uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

/// Loads 16 bits into a whole register. From plain C++, they would be widened again at each use.
__device__ __forceinline__ std::uint32_t load_halfword(std::uint32_t address) {
  std::uint32_t word;
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

/// Loads four floats at once. From plain C++, they would be loaded one by one, where each is used.
template <class Floats>
__device__ __forceinline__ Floats load_floats(std::uint32_t address) {
  Floats floats;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(floats.values[0]), "=f"(floats.values[1]), "=f"(floats.values[2]),
                 "=f"(floats.values[3])
               : "r"(address)
               : "memory");
  return floats;
}

/// Lane `l` names row `l % 8` of matrix `l / 8`, which is 16 bytes. It receives, from each matrix,
/// word `l % 4` of row `l / 4`.
__device__ __forceinline__ void load_matrices(std::uint32_t (&words)[4], std::uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

/// `__syncthreads` for one of `kGroups` groups of `kThreads`. The barrier is named by a constant,
/// or the block would reserve all 16, and fewer blocks would fit on an SM.
template <int kThreads, int kGroups>
__device__ __forceinline__ void wait_for_group(int group) {
  asm volatile("{ .reg .pred p; setp.eq.s32 p, %0, %1; @p bar.sync %2, %3; }" ::"r"(group),
               "n"(kGroups - 1), "n"(kGroups), "n"(kThreads)
               : "memory");
  if constexpr (kGroups > 1) wait_for_group<kThreads, kGroups - 1>(group);
}

/// `__syncthreads` for the block's first `kThreads`, while the others use no barrier 0.
template <int kThreads>
__device__ __forceinline__ void wait_for_first() {
  asm volatile("bar.sync 0, %0;" ::"n"(kThreads) : "memory");
}

/// The same, and says whether all of them voted yes.
template <int kThreads>
__device__ __forceinline__ bool all_of_first(bool vote) {
  int all;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.and.pred p, 0, %2, p; selp.b32 %0, 1, 0, p; }"
      : "=r"(all)
      : "r"(vote ? 1 : 0), "n"(kThreads)
      : "memory");
  return all != 0;
}

/// The same place in the shared memory of the cluster's block `rank`.
__device__ __forceinline__ std::uint32_t peer_address(const void* pointer, int rank) {
  std::uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

/// Stores four 8 x 8 matrices of 16-bit values. Lane `l` names row `l % 8` of matrix `l / 8`.
__device__ __forceinline__ void store_matrices(void* row, const std::uint32_t (&pairs)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
      : "memory");
}

/// The same, but each matrix's columns are stored as rows.
__device__ __forceinline__ void store_matrices_transposed(void* row,
                                                          const std::uint32_t (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

/// Stores to block `rank`, and counts the 16 bytes on that block's `barrier` when they land.
__device__ __forceinline__ void send(float4* place, float4 values, std::uint64_t* barrier,
                                     int rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
      "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(peer_address(place, rank)),
      "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(peer_address(barrier, rank))
      : "memory");
}

/// The same for one word.
__device__ __forceinline__ void send(int* place, int value, std::uint64_t* barrier, int rank) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
          peer_address(place, rank)),
      "r"(value), "r"(peer_address(barrier, rank))
      : "memory");
}

}  // namespace octavo::gpu::ptx

// Asynchronous copies between global and shared memory on sm90.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <cuda/ptx>

#include "cuda/ptx/async_load.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/shared.cuh"

namespace octavo::gpu::ptx {

/// A box of a matrix, by its first element.
struct BoxAt {
  const CUtensorMap* map;
  int row;
  int col;
  int matrix = 0;  ///< Within a stack.
};

/// An L2 policy. Data that passes through once should not push out data that is read again.
__device__ __forceinline__ std::uint64_t cache_policy(bool read_once) {
  std::uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    // Not `evict_normal`: such loads bypass the unit that merges different SMs' requests for one
    // line, which costs up to a third of a matmul's speed.
    asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

/// Safe before `wait_for_prior_grid`: all writes pass through L2, so it cannot go stale.
__device__ __forceinline__ void prefetch_box_to_l2(const BoxAt& box) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(box.map),
               "r"(box.col), "r"(box.row), "r"(box.matrix));
}

__device__ __forceinline__ void prefetch_box_to_l2(const BoxAt& box, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;" ::"l"(
          box.map),
      "r"(box.col), "r"(box.row), "r"(box.matrix), "l"(policy));
}

__device__ __forceinline__ void load_box(void* shared, const BoxAt& box, Barrier* barrier,
                                         std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(box.map), "r"(box.col), "r"(box.row), "r"(box.matrix), "r"(shared_address(barrier)),
      "l"(policy)
      : "memory");
}

/// The addresses and the size are multiples of 16.
__device__ __forceinline__ void load_bytes(std::uint32_t shared, const void* global, int bytes,
                                           Barrier* barrier) {
  cuda::ptx::cp_async_bulk(cuda::ptx::space_cluster, cuda::ptx::space_global,
                           shared_pointer<void>(shared), global, bytes, barrier);
}

/// Delivers the box to the same place, and signals the same barrier, in both blocks of a pair.
__device__ __forceinline__ void load_box_for_pair(void* shared, const BoxAt& box, Barrier* barrier,
                                                  std::uint64_t policy) {
  constexpr std::uint16_t kBothBlocks = 0b11;
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
          shared_address(shared)),
      "l"(box.map), "r"(box.col), "r"(box.row), "r"(box.matrix), "r"(shared_address(barrier)),
      "h"(kBothBlocks), "l"(policy)
      : "memory");
}

/// Orders the plain accesses to shared memory that this thread has made or waited for, before
/// those of TMA and wgmma.
__device__ __forceinline__ void fence_async_proxy() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_shared);
}

/// The same for global memory, before TMA reads what plain stores of this launch have written.
__device__ __forceinline__ void fence_async_proxy_global() {
  cuda::ptx::fence_proxy_async(cuda::ptx::space_global);
}

__device__ __forceinline__ void store_box(const BoxAt& box, const void* shared,
                                          std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint "
      "[%0, {%1, %2, %3}], [%4], %5;" ::"l"(box.map),
      "r"(box.col), "r"(box.row), "r"(box.matrix), "r"(shared_address(shared)), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void commit_stores() { cuda::ptx::cp_async_bulk_commit_group(); }

/// Waits until this thread's committed stores, but for the latest `kPending` batches, have read
/// their shared memory.
template <int kPending = 0>
__device__ __forceinline__ void wait_for_store_reads() {
  cuda::ptx::cp_async_bulk_wait_group_read(cuda::ptx::n32_t<kPending>{});
}

/// Arrives once this thread's `load_word` calls have landed.
__device__ __forceinline__ void arrive_after_words(Barrier* barrier) {
  cuda::ptx::cp_async_mbarrier_arrive_noinc(barrier);
}

}  // namespace octavo::gpu::ptx

// Barriers in shared memory, and across a cluster.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "cuda/ptx/shared.cuh"

namespace octavo::gpu::ptx {

/// A phase completes when every arrival has come and every expected byte has landed.
using Barrier = std::uint64_t;

__device__ __forceinline__ void init(Barrier* barrier, int arrivals) {
  cuda::ptx::mbarrier_init(barrier, static_cast<std::uint32_t>(arrivals));
}

__device__ __forceinline__ void arrive(Barrier* barrier) { cuda::ptx::mbarrier_arrive(barrier); }

__device__ __forceinline__ void arrive(Barrier* barrier, int arrivals) {
  cuda::ptx::mbarrier_arrive(barrier, static_cast<std::uint32_t>(arrivals));
}

/// Has the phase await these bytes too. The caller's own arrival must still be to come.
__device__ __forceinline__ void expect(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void arrive_expecting(Barrier* barrier, int bytes) {
  cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                       cuda::ptx::space_shared, barrier,
                                       static_cast<std::uint32_t>(bytes));
}

/// Publishes no writes to the peer, and so avoids the cluster-wide fence of `cuda::ptx`'s form.
/// Predicated, as a branch would cost the warp a reconvergence.
__device__ __forceinline__ void arrive_at_peer_if(bool condition, std::uint32_t cluster_address) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%1]; }" ::
          "r"(condition ? 1 : 0),
      "r"(cluster_address)
      : "memory");
}

/// Arrives on the same barrier in block `rank`, and has it await bytes that `send` will bring.
__device__ __forceinline__ void arrive_at_peer_expecting(Barrier* barrier, int rank, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(
                   peer_address(barrier, rank)),
               "r"(bytes)
               : "memory");
}

/// Waits for the phase of this parity to complete. Use cluster scope to read what a peer stored.
template <class Scope = cuda::ptx::scope_cta_t>
__device__ __forceinline__ void wait(Barrier* barrier, std::uint32_t parity, Scope scope = {}) {
#ifdef OCTAVO_BARRIER_TIMEOUT
  const long long deadline = clock64() + (1LL << 32);
#endif
  while (!cuda::ptx::mbarrier_try_wait_parity(cuda::ptx::sem_acquire, scope, barrier, parity)) {
#ifdef OCTAVO_BARRIER_TIMEOUT
    if (clock64() > deadline) __trap();
#endif
  }
}

/// Every thread calls this once the barriers are initialised. After it they are visible to the
/// block, to TMA and, in a cluster, to the peers, whose own barriers are then ready too.
__device__ __forceinline__ void publish_barriers(bool clustered) {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
  __syncthreads();
  if (clustered) {
    cuda::ptx::barrier_cluster_arrive(cuda::ptx::sem_relaxed);
    cuda::ptx::barrier_cluster_wait();
  }
}

/// True in one lane of a converged warp, always the same one.
__device__ __forceinline__ bool elect_one() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

}  // namespace octavo::gpu::ptx

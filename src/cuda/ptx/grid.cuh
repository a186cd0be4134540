// Ordering between kernels, and memory hints that may precede it.
#pragma once

namespace octavo::gpu::ptx {

/// Blocks until the preceding kernel has finished and its writes are visible. The clobber keeps
/// loads from moving above it.
__device__ __forceinline__ void wait_for_prior_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel's blocks move in and run as far as their own wait. Call it only after
/// `wait_for_prior_grid`: `linear` reads weights early because its quantiser has waited for them.
__device__ __forceinline__ void admit_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Safe before `wait_for_prior_grid`: all writes pass through L2, so it cannot go stale.
__device__ __forceinline__ void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

/// Brings a kernel's parameters to the constant cache while it may still be waiting for the prior
/// grid. They would otherwise miss one after another, on the way to its first loads.
template <class Params>
__device__ __forceinline__ void warm_parameters(const Params& params) {
  constexpr int kLineWords = 16;
  constexpr int kWords = sizeof params / sizeof(int);
  const int* const words = reinterpret_cast<const int*>(&params);
  int mixed = words[kWords - 1];
#pragma unroll
  for (int i = 0; i < kWords; i += kLineWords) mixed ^= words[i];
  // There is no prefetch for constants, and ptxas drops loads that decide nothing.
  asm volatile("{ .reg .pred p; setp.eq.s32 p, %0, -1; @p nanosleep.u32 0; }" ::"r"(mixed));
}

/// Drops 128 aligned bytes from L2 without writing them back. They then hold anything.
__device__ __forceinline__ void discard_line(void* global) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(global) : "memory");
}

}  // namespace octavo::gpu::ptx

// A hint that draws a run of global memory into L2.
#pragma once

namespace octavo::gpu::ptx {

/// Both arguments are multiples of 16. GPUs before Hopper have no such instruction, and do nothing.
__device__ __forceinline__ void prefetch_bytes([[maybe_unused]] const void* global,
                                               [[maybe_unused]] unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

}  // namespace octavo::gpu::ptx

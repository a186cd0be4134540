// Warpgroup instructions. All need sm_90a, and all four warps must execute them together.
#pragma once

#include <cstdint>

#include "cuda/ptx/shared.cuh"

namespace octavo::gpu::ptx {

inline constexpr int kWgmmaK = 32;  ///< Values of K in one 8-bit wgmma.

/// A matrix in shared memory with 128-byte rows, as TMA's 128-byte swizzle leaves it.
class WgmmaOperand {
 public:
  __device__ explicit WgmmaOperand(const void* first_row)
      : start_((shared_address(first_row) & kBlockOffsetMask) / kUnit) {}

  /// Moves along K, or down by a multiple of eight rows. The hardware swizzles the final address.
  __device__ WgmmaOperand operator+(int bytes) const {
    WgmmaOperand moved = *this;
    moved.start_ += bytes / kUnit;
    return moved;
  }

  __device__ std::uint64_t descriptor() const {
    constexpr std::uint64_t kEightRowStride = std::uint64_t{8 * 128 / kUnit} << 32;
    constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
    return kSwizzle128 | kEightRowStride | start_;
  }

 private:
  static constexpr int kUnit = 16;
  static constexpr std::uint32_t kBlockOffsetMask = 0x3FFFF;  // Higher bits name the block.

  std::uint32_t start_;
};

/// Orders earlier register accesses before the wgmmas that follow.
__device__ __forceinline__ void wgmma_begin() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all but the latest `kPending` groups, and keeps reads of `sums` from coming earlier.
template <int kPending, int kCount>
__device__ __forceinline__ void wgmma_wait(float (&sums)[kCount]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// Blocks until other warpgroups have given up enough.
template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Inline assembly cannot expand a parameter pack, so each width extends the lists of the last.
#define OCTAVO_NAMES_8 "%3, %4, %5, %6"
#define OCTAVO_NAMES_16 OCTAVO_NAMES_8 ", %7, %8, %9, %10"
#define OCTAVO_NAMES_32 OCTAVO_NAMES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define OCTAVO_NAMES_48 OCTAVO_NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define OCTAVO_NAMES_64 OCTAVO_NAMES_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define OCTAVO_NAMES_80 OCTAVO_NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define OCTAVO_NAMES_96 OCTAVO_NAMES_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define OCTAVO_NAMES_112 OCTAVO_NAMES_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define OCTAVO_NAMES_128 OCTAVO_NAMES_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define OCTAVO_NAMES_144 OCTAVO_NAMES_128 ", %67, %68, %69, %70, %71, %72, %73, %74"
#define OCTAVO_NAMES_160 OCTAVO_NAMES_144 ", %75, %76, %77, %78, %79, %80, %81, %82"
#define OCTAVO_NAMES_176 OCTAVO_NAMES_160 ", %83, %84, %85, %86, %87, %88, %89, %90"
#define OCTAVO_NAMES_192 OCTAVO_NAMES_176 ", %91, %92, %93, %94, %95, %96, %97, %98"

#define OCTAVO_FOUR(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define OCTAVO_SUMS_8 OCTAVO_FOUR(0)
#define OCTAVO_SUMS_16 OCTAVO_SUMS_8, OCTAVO_FOUR(4)
#define OCTAVO_SUMS_32 OCTAVO_SUMS_16, OCTAVO_FOUR(8), OCTAVO_FOUR(12)
#define OCTAVO_SUMS_48 OCTAVO_SUMS_32, OCTAVO_FOUR(16), OCTAVO_FOUR(20)
#define OCTAVO_SUMS_64 OCTAVO_SUMS_48, OCTAVO_FOUR(24), OCTAVO_FOUR(28)
#define OCTAVO_SUMS_80 OCTAVO_SUMS_64, OCTAVO_FOUR(32), OCTAVO_FOUR(36)
#define OCTAVO_SUMS_96 OCTAVO_SUMS_80, OCTAVO_FOUR(40), OCTAVO_FOUR(44)
#define OCTAVO_SUMS_112 OCTAVO_SUMS_96, OCTAVO_FOUR(48), OCTAVO_FOUR(52)
#define OCTAVO_SUMS_128 OCTAVO_SUMS_112, OCTAVO_FOUR(56), OCTAVO_FOUR(60)
#define OCTAVO_SUMS_144 OCTAVO_SUMS_128, OCTAVO_FOUR(64), OCTAVO_FOUR(68)
#define OCTAVO_SUMS_160 OCTAVO_SUMS_144, OCTAVO_FOUR(72), OCTAVO_FOUR(76)
#define OCTAVO_SUMS_176 OCTAVO_SUMS_160, OCTAVO_FOUR(80), OCTAVO_FOUR(84)
#define OCTAVO_SUMS_192 OCTAVO_SUMS_176, OCTAVO_FOUR(88), OCTAVO_FOUR(92)

// Starts `d[64, n] = rows[64, 32] * cols[n, 32]^T`, plus `d` if `add`. The inputs are listed as
// outputs so that they come first, and have the same numbers at every width.
#define OCTAVO_WGMMA_FP8(n)                                                         \
  __device__ __forceinline__ void wgmma_fp8(float (&d)[(n) / 2], WgmmaOperand rows, \
                                            WgmmaOperand cols, bool add) {          \
    std::uint64_t a = rows.descriptor();                                            \
    std::uint64_t b = cols.descriptor();                                            \
    int keep = add ? 1 : 0;                                                         \
    asm volatile(                                                                   \
        "{ .reg .pred p; setp.ne.b32 p, %2, 0; "                                    \
        "wgmma.mma_async.sync.aligned.m64n" #n                                      \
        "k32.f32.e4m3.e4m3 "                                                        \
        "{" OCTAVO_NAMES_##n "}, %0, %1, p, 1, 1; }"                                \
        : "+l"(a), "+l"(b), "+r"(keep), OCTAVO_SUMS_##n);                           \
  }

OCTAVO_WGMMA_FP8(8)
OCTAVO_WGMMA_FP8(16)
OCTAVO_WGMMA_FP8(32)
OCTAVO_WGMMA_FP8(48)
OCTAVO_WGMMA_FP8(64)
OCTAVO_WGMMA_FP8(96)
OCTAVO_WGMMA_FP8(128)
OCTAVO_WGMMA_FP8(160)
OCTAVO_WGMMA_FP8(176)
OCTAVO_WGMMA_FP8(192)

}  // namespace octavo::gpu::ptx

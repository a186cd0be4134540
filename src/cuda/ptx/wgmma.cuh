// Warpgroup instructions. All need sm_90a, and all four warps must execute them together.
#pragma once

#include <cstdint>

#include "cuda/ptx/shared.cuh"

namespace octavo::gpu::ptx {

inline constexpr int kWgmmaK = 32;  ///< Values of K in one 8-bit wgmma.

/// A matrix in shared memory with 128-byte rows, as TMA's 128-byte swizzle leaves it.
class WgmmaOperand {
 public:
  /// The address's high bits, which name the block, land in a stride that this layout never uses.
  __device__ explicit WgmmaOperand(const void* first_row)
      : start_(shared_address(first_row) / kUnit) {}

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

  std::uint32_t start_;
};

/// Orders earlier register accesses before the wgmmas that follow.
__device__ __forceinline__ void wgmma_begin() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Keeps the compiler from moving this register's reads or writes across this point.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ __forceinline__ void pin(std::uint32_t& value) {
  asm volatile("" : "+r"(value)::"memory");
}

/// Waits for all but the latest `kPending` groups.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// The same, and keeps reads of `sums` from coming earlier.
template <int kPending, class Sum, int kCount>
__device__ __forceinline__ void wgmma_wait(Sum (&sums)[kCount]) {
  wgmma_wait<kPending>();
#pragma unroll
  for (Sum& sum : sums) pin(sum);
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
#define OCTAVO_NAMES_8 "%0, %1, %2, %3"
#define OCTAVO_NAMES_16 OCTAVO_NAMES_8 ", %4, %5, %6, %7"
#define OCTAVO_NAMES_32 OCTAVO_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define OCTAVO_NAMES_48 OCTAVO_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define OCTAVO_NAMES_64 OCTAVO_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define OCTAVO_NAMES_80 OCTAVO_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define OCTAVO_NAMES_96 OCTAVO_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define OCTAVO_NAMES_128                                                          \
  OCTAVO_NAMES_96                                                                 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, " \
  "%63"
#define OCTAVO_NAMES_160 \
  OCTAVO_NAMES_128       \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define OCTAVO_NAMES_176 OCTAVO_NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define OCTAVO_NAMES_192 OCTAVO_NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define OCTAVO_NAMES_256                                                                       \
  OCTAVO_NAMES_192                                                                             \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, "   \
  "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, " \
  "%126, %127"

#define OCTAVO_FOUR(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define OCTAVO_SUMS_8(c) OCTAVO_FOUR(c, 0)
#define OCTAVO_SUMS_16(c) OCTAVO_SUMS_8(c), OCTAVO_FOUR(c, 4)
#define OCTAVO_SUMS_32(c) OCTAVO_SUMS_16(c), OCTAVO_FOUR(c, 8), OCTAVO_FOUR(c, 12)
#define OCTAVO_SUMS_48(c) OCTAVO_SUMS_32(c), OCTAVO_FOUR(c, 16), OCTAVO_FOUR(c, 20)
#define OCTAVO_SUMS_64(c) OCTAVO_SUMS_48(c), OCTAVO_FOUR(c, 24), OCTAVO_FOUR(c, 28)
#define OCTAVO_SUMS_80(c) OCTAVO_SUMS_64(c), OCTAVO_FOUR(c, 32), OCTAVO_FOUR(c, 36)
#define OCTAVO_SUMS_96(c) OCTAVO_SUMS_80(c), OCTAVO_FOUR(c, 40), OCTAVO_FOUR(c, 44)
#define OCTAVO_SUMS_128(c) \
  OCTAVO_SUMS_96(c), OCTAVO_FOUR(c, 48), OCTAVO_FOUR(c, 52), OCTAVO_FOUR(c, 56), OCTAVO_FOUR(c, 60)
#define OCTAVO_SUMS_160(c) \
  OCTAVO_SUMS_128(c), OCTAVO_FOUR(c, 64), OCTAVO_FOUR(c, 68), OCTAVO_FOUR(c, 72), OCTAVO_FOUR(c, 76)
#define OCTAVO_SUMS_176(c) OCTAVO_SUMS_160(c), OCTAVO_FOUR(c, 80), OCTAVO_FOUR(c, 84)
#define OCTAVO_SUMS_192(c) OCTAVO_SUMS_176(c), OCTAVO_FOUR(c, 88), OCTAVO_FOUR(c, 92)
#define OCTAVO_SUMS_256(c)                                                                \
  OCTAVO_SUMS_192(c), OCTAVO_FOUR(c, 96), OCTAVO_FOUR(c, 100), OCTAVO_FOUR(c, 104),       \
      OCTAVO_FOUR(c, 108), OCTAVO_FOUR(c, 112), OCTAVO_FOUR(c, 116), OCTAVO_FOUR(c, 120), \
      OCTAVO_FOUR(c, 124)

// Starts `d[64, n] = rows[64, 32] * cols[n, 32]^T`, plus `d` if `add`. The inputs' numbers follow
// the sums'.
#define OCTAVO_WGMMA_FP8(n, descriptors, keep)                                           \
  __device__ __forceinline__ void wgmma_fp8(float (&d)[(n) / 2], WgmmaOperand rows,      \
                                            WgmmaOperand cols, bool add) {               \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, " keep                                  \
                 ", 0; wgmma.mma_async.sync.aligned.m64n" #n                             \
                 "k32.f32.e4m3.e4m3 {" OCTAVO_NAMES_##n "}, " descriptors ", p, 1, 1; }" \
                 : OCTAVO_SUMS_##n("+f")                                                 \
                 : "l"(rows.descriptor()), "l"(cols.descriptor()), "r"(add ? 1 : 0));    \
  }

OCTAVO_WGMMA_FP8(8, "%4, %5", "%6")
OCTAVO_WGMMA_FP8(16, "%8, %9", "%10")
OCTAVO_WGMMA_FP8(32, "%16, %17", "%18")
OCTAVO_WGMMA_FP8(48, "%24, %25", "%26")
OCTAVO_WGMMA_FP8(64, "%32, %33", "%34")
OCTAVO_WGMMA_FP8(96, "%48, %49", "%50")
OCTAVO_WGMMA_FP8(128, "%64, %65", "%66")
OCTAVO_WGMMA_FP8(160, "%80, %81", "%82")
OCTAVO_WGMMA_FP8(176, "%88, %89", "%90")
OCTAVO_WGMMA_FP8(192, "%96, %97", "%98")

// Starts `d[64, n] += rows[64, 32] * cols[n, 32]^T`. `rows` must not change until it retires.
#define OCTAVO_WGMMA_INT8(n, inputs)                                                            \
  __device__ __forceinline__ void wgmma_int8(int (&d)[(n) / 2], const std::uint32_t (&rows)[4], \
                                             WgmmaOperand cols) {                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32.s8.s8 {" OCTAVO_NAMES_##n      \
                 "}, " inputs ", 1;"                                                            \
                 : OCTAVO_SUMS_##n("+r")                                                        \
                 : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]),                      \
                   "l"(cols.descriptor()));                                                     \
  }

OCTAVO_WGMMA_INT8(32, "{%16, %17, %18, %19}, %20")
OCTAVO_WGMMA_INT8(48, "{%24, %25, %26, %27}, %28")
OCTAVO_WGMMA_INT8(64, "{%32, %33, %34, %35}, %36")
OCTAVO_WGMMA_INT8(80, "{%40, %41, %42, %43}, %44")
OCTAVO_WGMMA_INT8(96, "{%48, %49, %50, %51}, %52")
OCTAVO_WGMMA_INT8(128, "{%64, %65, %66, %67}, %68")
OCTAVO_WGMMA_INT8(160, "{%80, %81, %82, %83}, %84")
OCTAVO_WGMMA_INT8(192, "{%96, %97, %98, %99}, %100")
OCTAVO_WGMMA_INT8(256, "{%128, %129, %130, %131}, %132")

}  // namespace octavo::gpu::ptx

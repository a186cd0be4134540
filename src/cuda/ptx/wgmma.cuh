// Warpgroup instructions. All need sm_90a, and all four warps must execute them together.
#pragma once

#include <cstdint>

#include "cuda/ptx/shared.cuh"

namespace octavo::gpu::ptx {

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

// NOLINTBEGIN(modernize-loop-convert): nvcc does not always unroll a loop over a range.

/// Zeroes sums, before the first wgmma that adds to them.
template <class Sum, int kCount>
__device__ __forceinline__ void clear(Sum (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    sums[i] = 0;
    pin(sums[i]);
  }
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
  for (int i = 0; i < kCount; ++i) pin(sums[i]);
}

// NOLINTEND(modernize-loop-convert)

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
#define OCTAVO_NAMES_112 OCTAVO_NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define OCTAVO_NAMES_128 OCTAVO_NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define OCTAVO_NAMES_144 OCTAVO_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define OCTAVO_NAMES_160 OCTAVO_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define OCTAVO_NAMES_192 \
  OCTAVO_NAMES_160       \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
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
#define OCTAVO_SUMS_112(c) OCTAVO_SUMS_96(c), OCTAVO_FOUR(c, 48), OCTAVO_FOUR(c, 52)
#define OCTAVO_SUMS_128(c) OCTAVO_SUMS_112(c), OCTAVO_FOUR(c, 56), OCTAVO_FOUR(c, 60)
#define OCTAVO_SUMS_144(c) OCTAVO_SUMS_128(c), OCTAVO_FOUR(c, 64), OCTAVO_FOUR(c, 68)
#define OCTAVO_SUMS_160(c) OCTAVO_SUMS_144(c), OCTAVO_FOUR(c, 72), OCTAVO_FOUR(c, 76)
#define OCTAVO_SUMS_192(c) \
  OCTAVO_SUMS_160(c), OCTAVO_FOUR(c, 80), OCTAVO_FOUR(c, 84), OCTAVO_FOUR(c, 88), OCTAVO_FOUR(c, 92)
#define OCTAVO_SUMS_256(c)                                                                \
  OCTAVO_SUMS_192(c), OCTAVO_FOUR(c, 96), OCTAVO_FOUR(c, 100), OCTAVO_FOUR(c, 104),       \
      OCTAVO_FOUR(c, 108), OCTAVO_FOUR(c, 112), OCTAVO_FOUR(c, 116), OCTAVO_FOUR(c, 120), \
      OCTAVO_FOUR(c, 124)

// Each starts `d[64, n] += rows[64, k] * cols[n, k]^T`, over 32 bytes of K. `rows` in registers
// must not change until it retires. The FP8 form starts from zero unless told to `add`.
#define OCTAVO_WGMMA(n, form) \
  "wgmma.mma_async.sync.aligned.m64n" #n form " {" OCTAVO_NAMES_##n "}, "

// NOLINTBEGIN(bugprone-macro-parentheses): string literals are joined.
#define OCTAVO_WGMMA_FROM_REGISTERS(name, Sum, constraint, n, form, inputs)              \
  __device__ __forceinline__ void name(Sum(&d)[(n) / 2], const std::uint32_t (&rows)[4], \
                                       WgmmaOperand cols) {                              \
    asm volatile(OCTAVO_WGMMA(n, form) inputs                                            \
                 : OCTAVO_SUMS_##n(constraint)                                           \
                 : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]),               \
                   "l"(cols.descriptor()));                                              \
  }
// NOLINTEND(bugprone-macro-parentheses)

// The six numbers are those of the inputs, which follow the sums'.
#define OCTAVO_WGMMAS(n, i0, i1, i2, i3, i4, i5)                                                   \
  __device__ __forceinline__ void wgmma_fp8(float (&d)[(n) / 2], WgmmaOperand rows,                \
                                            WgmmaOperand cols, bool add) {                         \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i2                                            \
                 ", 0; " OCTAVO_WGMMA(n, "k32.f32.e4m3.e4m3") "%" #i0 ", %" #i1 ", p, 1, 1; }"     \
                 : OCTAVO_SUMS_##n("+f")                                                           \
                 : "l"(rows.descriptor()), "l"(cols.descriptor()), "r"(add ? 1 : 0));              \
  }                                                                                                \
  __device__ __forceinline__ void wgmma_fp8(float (&d)[(n) / 2], const std::uint32_t (&rows)[4],   \
                                            WgmmaOperand cols, bool add) {                         \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i5 ", 0; " OCTAVO_WGMMA(                      \
                     n, "k32.f32.e4m3.e4m3") OCTAVO_INPUTS(i0, i1, i2, i3, i4) ", p, 1, 1; }"      \
                 : OCTAVO_SUMS_##n("+f")                                                           \
                 : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "l"(cols.descriptor()), \
                   "r"(add ? 1 : 0));                                                              \
  }                                                                                                \
  __device__ __forceinline__ void wgmma_int8(int (&d)[(n) / 2], WgmmaOperand rows,                 \
                                             WgmmaOperand cols) {                                  \
    asm volatile(OCTAVO_WGMMA(n, "k32.s32.s8.s8") "%" #i0 ", %" #i1 ", 1;"                         \
                 : OCTAVO_SUMS_##n("+r")                                                           \
                 : "l"(rows.descriptor()), "l"(cols.descriptor()));                                \
  }                                                                                                \
  OCTAVO_WGMMA_FROM_REGISTERS(wgmma_int8, int, "+r", n, "k32.s32.s8.s8",                           \
                              OCTAVO_INPUTS(i0, i1, i2, i3, i4) ", 1;")                            \
  OCTAVO_WGMMA_FROM_REGISTERS(wgmma_bf16, float, "+f", n, "k16.f32.bf16.bf16",                     \
                              OCTAVO_INPUTS(i0, i1, i2, i3, i4) ", 1, 1, 1, 0;")                   \
  OCTAVO_WGMMA_FROM_REGISTERS(wgmma_fp16, float, "+f", n, "k16.f32.f16.f16",                       \
                              OCTAVO_INPUTS(i0, i1, i2, i3, i4) ", 1, 1, 1, 0;")

#define OCTAVO_INPUTS(i0, i1, i2, i3, i4) "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4

OCTAVO_WGMMAS(8, 4, 5, 6, 7, 8, 9)
OCTAVO_WGMMAS(16, 8, 9, 10, 11, 12, 13)
OCTAVO_WGMMAS(32, 16, 17, 18, 19, 20, 21)
OCTAVO_WGMMAS(48, 24, 25, 26, 27, 28, 29)
OCTAVO_WGMMAS(64, 32, 33, 34, 35, 36, 37)
OCTAVO_WGMMAS(80, 40, 41, 42, 43, 44, 45)
OCTAVO_WGMMAS(96, 48, 49, 50, 51, 52, 53)
OCTAVO_WGMMAS(112, 56, 57, 58, 59, 60, 61)
OCTAVO_WGMMAS(128, 64, 65, 66, 67, 68, 69)
OCTAVO_WGMMAS(144, 72, 73, 74, 75, 76, 77)
OCTAVO_WGMMAS(160, 80, 81, 82, 83, 84, 85)
OCTAVO_WGMMAS(192, 96, 97, 98, 99, 100, 101)
OCTAVO_WGMMAS(256, 128, 129, 130, 131, 132, 133)

}  // namespace octavo::gpu::ptx

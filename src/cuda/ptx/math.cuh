// Arithmetic instructions that CUDA C++ does not expose.
#pragma once

#include <cstdint>

namespace octavo::gpu::ptx {

/// Unlike `fmaxf`, gives NaN if either side is NaN.
__device__ __forceinline__ float max_or_nan(float first, float second) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(first), "f"(second));
  return result;
}

__device__ __forceinline__ float min_or_nan(float first, float second) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(first), "f"(second));
  return result;
}

/// Appends the carry of `a + b` to `bits`. A comparison and a selection would take a third
/// instruction, and all would need the integer unit, which has half the rate.
__device__ __forceinline__ void shift_in_carry(std::uint32_t& bits, std::uint32_t a,
                                               std::uint32_t b) {
  asm("{ .reg .u32 sum; add.cc.u32 sum, %1, %2; madc.lo.u32 %0, %0, 2, 0; }"
      : "+r"(bits)
      : "r"(a), "r"(b));
}

/// Adds the value of the lane `distance` below, if there is one. The shuffle says whether there is,
/// where plain C++ would keep a comparison for each distance in registers.
__device__ __forceinline__ void add_from_below(int& value, int distance) {
  asm volatile(
      "{ .reg .pred p; .reg .s32 below; shfl.sync.up.b32 below|p, %0, %1, 0, -1; "
      "@p add.s32 %0, %0, below; }"
      : "+r"(value)
      : "r"(distance));
}

struct Halves {
  std::uint16_t low;
  std::uint16_t high;
};

/// A conversion can read either half of a register, but ptxas does not see that in a shift.
__device__ __forceinline__ Halves halves_of(std::uint32_t word) {
  Halves halves;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves.low), "=h"(halves.high) : "r"(word));
  return halves;
}

/// `sums[16, 8] += a[16, 16] * b[8, 16]^T` across a warp, with fp16 operands.
__device__ __forceinline__ void mma_fp16(float (&sums)[4], const std::uint32_t (&a)[4],
                                         const std::uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/// The same with bf16 operands.
__device__ __forceinline__ void mma_bf16(float (&sums)[4], const std::uint32_t (&a)[4],
                                         const std::uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/// Rounds to nearest. A tensor core would cut the low bits off.
__device__ __forceinline__ std::uint32_t to_tf32(float value) {
  std::uint32_t rounded;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
  return rounded;
}

/// As `mma_fp16`, for `a[16, 8]` and `b[8, 8]` in TF32.
__device__ __forceinline__ void mma_tf32(float (&sums)[4], const std::uint32_t (&a)[4],
                                         const std::uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/// The same for `a[16, 32]` and `b[8, 32]` in int8.
__device__ __forceinline__ void mma_int8(int (&sums)[4], const std::uint32_t (&a)[4],
                                         const std::uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/// The same with `a` unsigned.
__device__ __forceinline__ void mma_uint8(int (&sums)[4], const std::uint32_t (&a)[4],
                                          const std::uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/// The same in FP8, which needs sm89.
__device__ __forceinline__ void mma_fp8(float (&sums)[4], const std::uint32_t (&a)[4],
                                        const std::uint32_t (&b)[2]) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

/// Any function of three bits, given as its result for 0xF0, 0xCC and 0xAA.
template <int kTable>
__device__ __forceinline__ std::uint32_t bitwise(std::uint32_t a, std::uint32_t b,
                                                 std::uint32_t c) {
  std::uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, %4;" : "=r"(result) : "r"(a), "r"(b), "r"(c), "n"(kTable & 0xFF));
  return result;
}

/// Four values clamped to int8, the first in the low byte.
__device__ __forceinline__ std::uint32_t pack_int8(int first, int second, int third, int fourth) {
  std::uint32_t word;
  asm("{ .reg .b32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0; "
      "cvt.pack.sat.s8.s32.b32 %0, %2, %1, high; }"
      : "=r"(word)
      : "r"(first), "r"(second), "r"(third), "r"(fourth));
  return word;
}

}  // namespace octavo::gpu::ptx

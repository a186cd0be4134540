// The special function unit's approximations, in one instruction each. Subnormals count as zero.
#pragma once

namespace octavo::gpu::ptx {

__device__ __forceinline__ float quick_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ float quick_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

}  // namespace octavo::gpu::ptx

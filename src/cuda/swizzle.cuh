// Rows of 128 bytes in shared memory, as TMA's swizzle leaves them.
//
// Chunk `c` of row `r` lies in place `c ^ r % 8`, so that a row's chunks, which are written
// together, and eight rows' chunks, which are read together, all fall in different banks.
#pragma once

#include <cstdint>

#include "cuda/ptx/async_load.cuh"
#include "cuda/ptx/shared.cuh"
#include "plan/gpu.hpp"

namespace octavo::gpu {

using ptx::kChunkBytes;

__device__ __forceinline__ std::uint32_t place_of(unsigned row, unsigned chunk) {
  return row * plan::kBankBytes + (chunk ^ row % 8) * kChunkBytes;
}

/// From the place of a chunk, that of the one `rows` below it and `chunks` after it. The sum of the
/// two rows' numbers must not carry within their low three bits, nor that of the chunks'.
__device__ __forceinline__ std::uint32_t moved(std::uint32_t place, int rows, int chunks) {
  return (place ^ (chunks ^ rows % 8) * kChunkBytes) + rows * plan::kBankBytes;
}

}  // namespace octavo::gpu

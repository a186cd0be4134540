// Where a slice keeps its FP8 tokens once they are widened.
#pragma once

#include <cstdint>

#include "cuda/sm80/mainloop/fp8_mma.cuh"
#include "cuda/sm80/pipeline/thread_coords.cuh"

namespace octavo::gpu::sm80 {

using TokenOperand = Fp8Operand<2>;

/// An operand buffer holds each lane's operands whole, and a warp's side by side.
__device__ __forceinline__ TokenOperand& operand(std::uint32_t buffer, int fragment, int step,
                                                 const ThreadCoords& thread) {
  return shared_at<TokenOperand>(
      buffer + ((fragment * kMmaSteps + step) * kWarpSize + thread.lane) * sizeof(TokenOperand));
}

}  // namespace octavo::gpu::sm80

// Where both FP8 products find their operands.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/sm80/fp8_mma.cuh"
#include "cuda/sm80/rows.cuh"

namespace octavo::gpu::sm80 {

/// A warp's FP8 weights. A thread's sums come from every eighth row of the stage, so this order
/// makes them four neighbouring channels.
using WeightLoader = RowLoader<kWarpChannels / 8, 1, kWarpChannels / 8>;

__device__ __forceinline__ WeightLoader weight_loader(const Fp8Inputs& inputs,
                                                      const plan::Tile& tile, const Seat& seat) {
  return {inputs.weights,
          element<std::byte>(inputs.weights, seat.first_channel(tile), 0) +
              tile.expert * inputs.expert_stride,
          inputs.scales.channels - seat.first_channel(tile), seat.lane};
}

using Tokens = Fp8Operand<2>;

/// A panel holds each lane's operands whole, and a warp's side by side.
__device__ __forceinline__ Tokens& operand(std::uint32_t panel, int fragment, int depth,
                                           const Seat& seat) {
  return shared_at<Tokens>(panel +
                           ((fragment * kDepths + depth) * kWarpSize + seat.lane) * sizeof(Tokens));
}

}  // namespace octavo::gpu::sm80

// Stores to an output of any type and strides.
#pragma once

#include <cstdint>

#include "cuda/quad.cuh"
#include "cuda/sm90/params.hpp"
#include "cuda/sm90/tiling.cuh"

namespace octavo::gpu::sm90 {

/// Adds the bias to four neighbouring channels of one token and stores those that exist.
__device__ __forceinline__ void store_quad(const Output& output, int token, int channel,
                                           float4 quad) {
  const Matrix& out = output.matrix;
  if (channel >= static_cast<int>(out.cols)) return;
  auto sums = bit_cast<Quad>(quad);
  if (output.bias.data != nullptr) {
    const Quad biases = load_quad(output.bias, channel, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums.values[i] += biases.values[i];
  }
  with_float_type(out.dtype, [&]<class T>(T) {
    gpu::store_quad(output, element<T>(out, token, channel), channel, sums);
  });
}

/// Stores a swapped tile's fragment, which starts at this token and channel of the tile.
///
/// A lane holds two tokens of two distant channels. A 4 x 4 transpose among the lanes of four
/// neighbouring channels gives it one token of all four, so the warp writes whole sectors.
__device__ __forceinline__ void store_swapped(const Output& output, const plan::Tile& tile,
                                              const Seat& seat, int first_token, int first_channel,
                                              float4 values) {
  // Swaps `first` in the lanes that have `bit` set with `second` in the lanes that do not.
  const auto exchange = [&](float& first, float& second, int bit) {
    const bool upper = (seat.lane & bit) != 0;
    const float received = __shfl_xor_sync(kAllLanes, upper ? first : second, bit);
    first = upper ? received : first;
    second = upper ? second : received;
  };
  exchange(values.x, values.y, 4);
  exchange(values.z, values.w, 4);
  exchange(values.x, values.z, 8);
  exchange(values.y, values.w, 8);
  const int kept = seat.row() % 4;  // Which of its four values each of those lanes gave.
  const int token = first_token + seat.col() + kept % 2;
  const int channel = first_channel + kept / 2 * 8 + seat.row() - kept;
  if (token < tile.tokens) {
    store_quad(output, tile.first_token + token, tile.first_channel + channel, values);
  }
}

}  // namespace octavo::gpu::sm90

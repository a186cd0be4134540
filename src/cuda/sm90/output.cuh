// Stores to an output of any type and strides.
#pragma once

#include <cstdint>

#include "cuda/element.cuh"
#include "cuda/sm90/params.hpp"
#include "cuda/sm90/tiling.cuh"

namespace octavo::gpu::sm90 {

/// Adds the bias to four neighbouring channels of one token and stores those that exist.
__device__ __forceinline__ void store_quad(const Output& output, int token, int channel,
                                           float4 quad) {
  const Matrix& out = output.matrix;
  const int count = static_cast<int>(out.cols) - channel;
  if (count <= 0) return;
  auto sums = bit_cast<Pack<float, 4>>(quad);
  if (output.bias.data != nullptr) {
    with_float_type(output.bias.dtype, [&]<class T>(T) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums.values[i] +=
            static_cast<float>(*element<T>(output.bias, 0, channel + min(i, count - 1)));
      }
    });
  }
  with_float_type(out.dtype, [&]<class T>(T) {
    Pack<T, 4> results;
#pragma unroll
    for (int i = 0; i < 4; ++i) results.values[i] = static_cast<T>(sums.values[i]);
    T* first = element<T>(out, token, channel);
    if (output.aligned_quads && count >= 4) {
      *reinterpret_cast<Pack<T, 4>*>(first) = results;
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) first[i * out.col_stride] = results.values[i];
    }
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

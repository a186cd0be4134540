// Stores a swapped tile to an output of any type and strides.
#pragma once

#include <cstdint>

#include "cuda/quad.cuh"
#include "cuda/sm90/pipeline/thread.cuh"

namespace octavo::gpu::sm90 {

/// Stores a swapped tile's fragment, which starts at this token and channel of the tile.
///
/// A lane holds two tokens of two distant channels. A 4 x 4 transpose among the lanes of four
/// neighbouring channels gives it one token of all four, so the warp writes whole sectors.
__device__ __forceinline__ void store_swapped(const Output& output, const plan::Tile& tile,
                                              const Thread& thread, int first_token,
                                              int first_channel, float4 values) {
  // Swaps `first` in the lanes that have `bit` set with `second` in the lanes that do not.
  const auto exchange = [&](float& first, float& second, int bit) {
    const bool upper = (thread.lane & bit) != 0;
    const float received = __shfl_xor_sync(kAllLanes, upper ? first : second, bit);
    first = upper ? received : first;
    second = upper ? second : received;
  };
  exchange(values.x, values.y, 4);
  exchange(values.z, values.w, 4);
  exchange(values.x, values.z, 8);
  exchange(values.y, values.w, 8);
  const int kept = thread.row() % 4;  // Which of its four values each of those lanes gave.
  const int token = first_token + thread.col() + kept % 2;
  const int channel = first_channel + kept / 2 * 8 + thread.row() - kept;
  if (token < tile.tokens) {
    store_quad(output, tile.first_token + token, tile.first_channel + channel,
               bit_cast<Quad>(values));
  }
}

}  // namespace octavo::gpu::sm90

// Stores to an output of any type and strides.
#pragma once

#include <cstdint>

#include "cuda/element.cuh"
#include "cuda/sm90/params.hpp"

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

}  // namespace octavo::gpu::sm90

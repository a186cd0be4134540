// Four neighbouring channels, in matrices of any type and strides.
#pragma once

#include "cuda/element.cuh"
#include "cuda/operands.hpp"

namespace octavo::gpu {

using Quad = Pack<float, 4>;

/// From a matrix of one row, which may have null data. Channels past its end repeat the last.
__device__ __forceinline__ Quad load_quad(const ConstMatrix& row, int channel, float absent) {
  Quad quad{{absent, absent, absent, absent}};
  if (row.data == nullptr) return quad;
  with_float_type(row.dtype, [&]<class T>(T) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      quad.values[i] =
          static_cast<float>(*element<T>(row, 0, min(channel + i, static_cast<int>(row.cols) - 1)));
    }
  });
  return quad;
}

template <class T>
__device__ __forceinline__ Pack<T, 4> convert_quad(const Quad& quad) {
  Pack<T, 4> results;
#pragma unroll
  for (int i = 0; i < 4; ++i) results.values[i] = static_cast<T>(quad.values[i]);
  return results;
}

/// Adds any addend to a token's results, and stores those whose channels exist.
__device__ __forceinline__ void store_quad(const Destination& output, int token, int channel,
                                           Quad quad) {
  const Matrix& out = output.matrix;
  const int count = static_cast<int>(out.cols) - channel;
  if (count <= 0) return;
  if (output.addend.data != nullptr) {
    const Quad addend = load_quad(slice_rows(output.addend, token, 1), channel, 0);
#pragma unroll
    for (int i = 0; i < 4; ++i) quad.values[i] += addend.values[i];
  }
  with_float_type(out.dtype, [&]<class T>(T) {
    T* const first = element<T>(out, token, channel);
    const Pack<T, 4> results = convert_quad<T>(quad);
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

}  // namespace octavo::gpu

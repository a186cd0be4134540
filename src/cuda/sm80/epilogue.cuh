// How a tile's sums become results.
#pragma once

#include "cuda/quad.cuh"
#include "cuda/sm80/tiling.cuh"

namespace octavo::gpu::sm80 {

/// A thread's sums for one of a fragment's two tokens.
template <class Sum>
__device__ __forceinline__ Pack<Sum, 4> of_token(const Sum (&sums)[kHalves][4], int token) {
  return {{sums[0][token], sums[0][2 + token], sums[1][token], sums[1][2 + token]}};
}

/// Writes a slice's sums with a token to a row, as the output has them.
template <class T, bool kHoldsQuads, class Sum>
__device__ __forceinline__ void lay_out(const Sums<T, Sum>& sums, const Seat& seat) {
  Sum* first = shared_memory<Sum>() + (seat.slice * T::kTokens + seat.col()) * T::kSumsPitch +
               seat.column * kWarpChannels + (kHoldsQuads ? 4 : 1) * seat.row();
#pragma unroll
  for (int i = 0; i < 2 * T::kFragments; ++i) {
    Sum* row = first + (i / 2 * kMmaTokens + i % 2) * T::kSumsPitch;
    const Pack<Sum, 4> four = of_token(sums[i / 2], i % 2);
    if constexpr (kHoldsQuads) {
      *reinterpret_cast<Pack<Sum, 4>*>(row) = four;
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) row[8 * j] = four.values[j];
    }
  }
}

/// Each thread keeps to four channels. It adds the slices' sums in order, so results repeat.
template <class T, class Product>
__device__ __forceinline__ void add_slices(const Product& product, const plan::sm80::Layout& layout,
                                           const Destination& output, const plan::Tile& tile) {
  using Four = Pack<typename Product::Sum, 4>;
  constexpr int kQuads = T::kSliceWarps * kWarpChannels / 4;
  const int quad = static_cast<int>(threadIdx.x % kQuads);
  const int channel = tile.first_channel + 4 * quad;
  if (channel >= output.matrix.cols) return;
  const auto finish = product.finisher(output, channel);
  constexpr int kPitch = T::kSumsPitch / 4;
  const int step = static_cast<int>(blockDim.x / kQuads);
  with_float_type(output.matrix.dtype, [&]<class Out>(Out) {
    int token = static_cast<int>(threadIdx.x / kQuads);
    Out* out = element<Out>(output.matrix, tile.first_token + token, channel);
#pragma unroll 1
    for (; token < tile.tokens; token += step, out += step * output.matrix.row_stride) {
      const Four* parts = shared_memory<Four>() + token * kPitch + quad;
      Four sums = parts[0];
#pragma unroll 1
      for (int slice = 1; slice < layout.split; ++slice) {
        const Four part = parts[slice * T::kTokens * kPitch];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums.values[i] += part.values[i];
      }
      store_quad(output, out, channel, finish(tile.first_token + token, sums));
    }
  });
}

/// For a lone slice, and an output of whole, aligned quads.
template <class T>
__device__ __forceinline__ void store_from_registers(const auto& product,
                                                     const Sums<T, float>& sums,
                                                     const Destination& output,
                                                     const plan::Tile& tile, const Seat& seat) {
  const int channel = seat.first_channel(tile) + 4 * seat.row();
  if (channel >= output.matrix.cols) return;
  const auto finish = product.finisher(output, channel);
  with_float_type(output.matrix.dtype, [&]<class Out>(Out) {
    Out* first = element<Out>(output.matrix, tile.first_token + seat.col(), 0) + channel;
#pragma unroll
    for (int i = 0; i < 2 * T::kFragments; ++i) {
      const int below = i / 2 * kMmaTokens + i % 2;
      if (seat.col() + below >= tile.tokens) break;
      *reinterpret_cast<Pack<Out, 4>*>(first + below * output.matrix.row_stride) =
          convert_quad<Out>(finish(0, of_token(sums[i / 2], i % 2)));
    }
  });
}

/// Afterwards, shared memory is free for the next tile's loads.
template <class T, class Product, class Params>
__device__ __forceinline__ void store(const Product& product,
                                      const Sums<T, typename Product::Sum>& sums,
                                      const Params& params, const plan::Tile& tile) {
  const Seat seat(T::kSliceWarps);  // Afresh, so that it takes no registers from the mainloop.
  const Destination& output = params.output;
  if constexpr (Product::kHoldsQuads) {
    if (params.layout.split == 1 && output.aligned_quads && output.matrix.cols % 4 == 0) {
      store_from_registers<T>(product, sums, output, tile, seat);
      __syncthreads();
      return;
    }
  }
  __syncthreads();  // The sums overwrite the ring, in which no load is still to land.
  lay_out<T, Product::kHoldsQuads>(sums, seat);
  __syncthreads();
  add_slices<T>(product, params.layout, output, tile);
  __syncthreads();
}

}  // namespace octavo::gpu::sm80

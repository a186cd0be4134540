// One tile's life, in any format.
#pragma once

#include <cstdint>

#include "cuda/quad.cuh"
#include "cuda/sm80/ring.cuh"

namespace octavo::gpu::sm80 {

/// Writes a slice's sums with a token to a row, as the output has them.
template <class T, class Sum>
__device__ __forceinline__ void lay_out(const Sums<T, Sum>& sums, const Seat& seat) {
  Sum* first = shared_memory<Sum>() + (seat.slice * T::kTokens + seat.col()) * T::kSumsPitch +
               seat.column * kWarpChannels + seat.row();
#pragma unroll
  for (int fragment = 0; fragment < T::kFragments; ++fragment) {
#pragma unroll
    for (int i = 0; i < kHalves * 4; ++i) {
      first[(fragment * kMmaTokens + i % 2) * T::kSumsPitch + i / 2 * 8] =
          sums[fragment][i / 4][i % 4];
    }
  }
}

/// Each thread keeps to four channels. It adds the slices' sums in order, so results repeat.
template <class T, class Product>
__device__ __forceinline__ void store(const Product& product, const plan::sm80::Layout& layout,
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

template <class T, class Product, class Params>
__device__ __forceinline__ void compute_tile(const Params& params, const plan::Tile& tile) {
  const Seat seat(T::kSliceWarps);
  const Product product(params.inputs, tile, seat);
  Ring<T> ring(params.layout, seat, tile.end_block);
  Sums<T, typename Product::Sum> sums = {};
  product.multiply(ring, sums);
  __syncthreads();  // The sums overwrite the ring, in which no load is still to land.
  lay_out<T>(sums, seat);
  __syncthreads();
  store<T>(product, params.layout, params.output, tile);
  __syncthreads();  // The next tile's loads overwrite the sums.
}

}  // namespace octavo::gpu::sm80

// One tile's life, in any format.
#pragma once

#include "cuda/sm80/epilogue.cuh"
#include "cuda/sm80/ring.cuh"

namespace octavo::gpu::sm80 {

/// The tile is found afresh for the epilogue, as large ones have no registers to hold it.
template <class T, class Product, class Params>
__device__ __forceinline__ void compute_tile(const Params& params, auto find_tile) {
  const plan::Tile tile = find_tile();
  const Seat seat(T::kSliceWarps);
  const Product product(params.inputs, tile, seat);
  Ring<T> ring(params.layout, seat, tile.end_block);
  Sums<T, typename Product::Sum> sums = {};
  product.multiply(ring, sums);
  store<T>(product, sums, params, find_tile());
}

}  // namespace octavo::gpu::sm80

// How a tile's sums reach the output.
//
// A mainloop names its `Finisher`, and says with `kHoldsQuads` whether a thread's four channels are
// neighbours. If not, they are eight apart.
#pragma once

#include "cuda/quad.cuh"
#include "cuda/sm80/pipeline/thread_coords.cuh"

namespace octavo::gpu::sm80 {

/// A thread's sums for one of a fragment's two tokens.
template <class Sum>
__device__ __forceinline__ Pack<Sum, 4> of_token(const Sum (&sums)[kHalves][4], int token) {
  return {{sums[0][token], sums[0][2 + token], sums[1][token], sums[1][2 + token]}};
}

/// Each quad is one aligned store, with nothing to add.
__device__ __forceinline__ bool takes_whole_quads(const Destination& output) {
  return output.aligned_quads && output.matrix.cols % 4 == 0 && output.addend.data == nullptr;
}

/// Writes a slice's sums to the output staging, with a token to a row.
template <class T, bool kHoldsQuads, class Sum>
__device__ __forceinline__ void stage_sums(const Sums<T, Sum>& sums, const Layout& layout,
                                           const ThreadCoords& thread) {
  const int pitch = plan::sm80::staging_pitch(T::slice_warps(layout));
  Sum* first = shared_memory<Sum>() + (thread.slice * T::kTokens + thread.col()) * pitch +
               thread.column * kWarpChannels + (kHoldsQuads ? 4 : 1) * thread.row();
#pragma unroll
  for (int i = 0; i < 2 * T::kFragments; ++i) {
    Sum* row = first + (i / 2 * kMmaTokens + i % 2) * pitch;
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
template <class T, class Finisher>
__device__ __forceinline__ void store_from_staging(const Params& params, const plan::Tile& tile) {
  using Four = Pack<typename Finisher::Sum, 4>;
  const Destination& output = params.output;
  const unsigned quads = T::slice_warps(params.layout) * kWarpChannels / 4;
  const unsigned thread = kept(threadIdx.x);  // Or its quotient is held through the mainloop.
  const int quad = static_cast<int>(thread % quads);
  const int channel = tile.first_channel + 4 * quad;
  if (channel >= output.matrix.cols) return;
  const Finisher finish(params, tile, channel);
  const int pitch = plan::sm80::staging_pitch(T::slice_warps(params.layout)) / 4;
  const int step = static_cast<int>(blockDim.x / quads);
  const int first_token = static_cast<int>(thread / quads);
  const auto results_of = [&](int token) {
    const Four* parts = shared_memory<Four>() + token * pitch + quad;
    Four sums = parts[0];
#pragma unroll 1
    for (int slice = 1; slice < params.layout.split; ++slice) {
      const Four part = parts[slice * T::kTokens * pitch];
#pragma unroll
      for (int i = 0; i < 4; ++i) sums.values[i] += part.values[i];
    }
    const int row = tile.first_token + token;
    return finish(sums, row, Finisher::token_scale(params.inputs.scales, row, tile.expert));
  };
  if (!takes_whole_quads(output)) {
#pragma unroll 1
    for (int token = first_token; token < tile.tokens; token += step) {
      store_quad(output, tile.first_token + token, channel, results_of(token));
    }
    return;
  }
  // The loop above finds the type and the address for each token, which costs up to 2%.
  with_float_type(output.matrix.dtype, [&]<class Out>(Out) {
    Out* out = element<Out>(output.matrix, tile.first_token + first_token, channel);
#pragma unroll 1
    for (int token = first_token; token < tile.tokens; token += step) {
      *reinterpret_cast<Pack<Out, 4>*>(out) = convert_quad<Out>(results_of(token));
      out += step * output.matrix.row_stride;
    }
  });
}

/// The scales of a thread's tokens, in the order of its sums. Lanes load one in every 32 and trade.
template <class T, class Finisher>
__device__ __forceinline__ void load_token_scales(float (&own)[2 * T::kFragments],
                                                  const Scales& scales, const plan::Tile& tile,
                                                  const ThreadCoords& thread) {
  float loaded[ceil_div(T::kTokens, kWarpSize)];
#pragma unroll
  for (int first = 0; first < T::kTokens; first += kWarpSize) {
    const int token = tile.first_token + min(first + thread.lane, tile.tokens - 1);
    loaded[first / kWarpSize] = Finisher::token_scale(scales, token, tile.expert);
  }
#pragma unroll
  for (int i = 0; i < 2 * T::kFragments; ++i) {
    const int below = i / 2 * kMmaTokens + i % 2;
    own[i] = __shfl_sync(kAllLanes, loaded[below / kWarpSize], below % kWarpSize + thread.col());
  }
}

/// For a lone slice, and an output that takes whole quads.
template <class T, class Finisher>
__device__ __forceinline__ void store_from_registers(const Sums<T, typename Finisher::Sum>& sums,
                                                     const Params& params, const plan::Tile& tile,
                                                     const ThreadCoords& thread) {
  const Matrix& out = params.output.matrix;
  const int channel = thread.first_channel(tile) + 4 * thread.row();
  float scales[2 * T::kFragments] = {};
  if constexpr (Finisher::kScalesTokens) {
    load_token_scales<T, Finisher>(scales, params.inputs.scales, tile, thread);
  }
  if (channel >= out.cols) return;
  const Finisher finish(params, tile, channel);
  with_float_type(out.dtype, [&]<class Out>(Out) {
    const int first_token = tile.first_token + thread.col();
    Out* first = element<Out>(out, first_token, 0) + channel;
#pragma unroll
    for (int i = 0; i < 2 * T::kFragments; ++i) {
      const int below = i / 2 * kMmaTokens + i % 2;
      if (thread.col() + below >= tile.tokens) break;
      *reinterpret_cast<Pack<Out, 4>*>(first + below * out.row_stride) =
          convert_quad<Out>(finish(of_token(sums[i / 2], i % 2), first_token + below, scales[i]));
    }
  });
}

/// Afterwards, shared memory is free for the next tile's loads.
template <class T, class Loop>
__device__ __forceinline__ void store(const Sums<T, typename Loop::Finisher::Sum>& sums,
                                      const Params& params, const plan::Tile& tile) {
  // Afresh, so that it takes no registers from the mainloop.
  const ThreadCoords thread(T{}, params.layout);
  if constexpr (Loop::kHoldsQuads) {
    if (params.layout.split == 1 && takes_whole_quads(params.output)) {
      store_from_registers<T, typename Loop::Finisher>(sums, params, tile, thread);
      __syncthreads();  // No warp still reads the ring.
      return;
    }
  }
  __syncthreads();  // The staging overwrites the ring, in which no load is still to land.
  stage_sums<T, Loop::kHoldsQuads>(sums, params.layout, thread);
  __syncthreads();  // The staging is full.
  store_from_staging<T, typename Loop::Finisher>(params, tile);
  __syncthreads();  // No thread still reads it.
}

}  // namespace octavo::gpu::sm80

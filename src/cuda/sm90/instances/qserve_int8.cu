// QServe's 4-bit weights by INT8 tokens.
#include "cuda/sm90/instances/qserve/decoder.cuh"
#include "cuda/sm90/instances/qserve/group_loader.cuh"
#include "cuda/sm90/instances/qserve/narrow_mainloop.cuh"
#include "cuda/sm90/kernels/dense.cuh"
#include "cuda/sm90/load/lone_token_row.cuh"

namespace octavo::gpu::sm90 {
namespace {

template <class T>
struct QServeProduct {
  using ScaleLoader = GroupLoader<T>;

  __device__ __forceinline__ static void multiply(const DenseParams& params, Pipeline<T>& pipeline,
                                                  const plan::Tile& tile, const Thread& thread,
                                                  Sums<T>& sums) {
    if constexpr (T::kQuantizes) LoneToken<T>(params, thread).quantize(tile);
    if constexpr (T::kUsesMmaSync) {
      NarrowProduct<T>(thread).multiply(pipeline, tile.blocks(), sums[0]);
    } else {
      PackDecoder<T> decoder(thread);
      multiply_decoded(pipeline, tile.blocks(), thread, decoder, sums);
    }
  }
};

}  // namespace

template <>
void launch_kernel<Format::qserve, DType::int8>(int kernel, const DenseParams& params,
                                                const LaunchShape& shape, const Queue& queue) {
  launch_dense<Format::qserve, DType::int8, QServeProduct>(kernel, params, shape, queue);
}

}  // namespace octavo::gpu::sm90

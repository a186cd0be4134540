// INT8 weights by INT8 tokens.
#include "cuda/sm90/kernels/dense.cuh"
#include "cuda/sm90/load/scales.cuh"
#include "cuda/sm90/mainloop/exact.cuh"

namespace octavo::gpu::sm90 {
namespace {

template <class T>
struct Int8Product {
  using ScaleLoader = NoScales;

  __device__ __forceinline__ static void multiply(const DenseParams& /*params*/,
                                                  Pipeline<T>& pipeline, const plan::Tile& tile,
                                                  const Thread& thread, Sums<T>& sums) {
    multiply_exactly(pipeline, tile.blocks(), thread, sums);
  }
};

}  // namespace

template <>
void launch_kernel<Format::int8, DType::int8>(int kernel, const DenseParams& params,
                                              const LaunchShape& shape, const Queue& queue) {
  launch_dense<Format::int8, DType::int8, Int8Product>(kernel, params, shape, queue);
}

}  // namespace octavo::gpu::sm90

// FP8 weights by FP8 tokens.
#include <type_traits>

#include "cuda/sm90/kernels/dense.cuh"
#include "cuda/sm90/load/lone_token_blocks.cuh"
#include "cuda/sm90/load/scales.cuh"
#include "cuda/sm90/mainloop/promoting.cuh"

namespace octavo::gpu::sm90 {
namespace {

template <class T>
struct Fp8Product {
  using ScaleLoader = std::conditional_t<T::kQuantizes, LoneTokenLoader<T>, sm90::ScaleLoader<T>>;

  __device__ __forceinline__ static void multiply(const DenseParams& /*params*/,
                                                  Pipeline<T>& pipeline, const plan::Tile& tile,
                                                  const Thread& thread, Sums<T>& sums) {
    multiply_promoting<T>(pipeline, tile.blocks(), thread, sums);
  }
};

}  // namespace

template <>
void launch_kernel<Format::fp8, DType::fp8>(int kernel, const DenseParams& params,
                                            const LaunchShape& shape, const Queue& queue) {
  launch_dense<Format::fp8, DType::fp8, Fp8Product>(kernel, params, shape, queue);
}

}  // namespace octavo::gpu::sm90

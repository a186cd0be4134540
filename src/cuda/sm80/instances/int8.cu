// INT8 weights by INT8 tokens. Tensor cores read the codes as they are.
#include "cuda/sm80/kernels/matmul.cuh"

namespace octavo::gpu::sm80 {

template <>
class IntegerWeights<Format::int8> {
 public:
  static constexpr bool kHoldsQuads = true;
  static constexpr bool kMayHaveZeros = false;

  __device__ IntegerWeights(const Inputs& inputs, const plan::Tile& tile,
                            const ThreadCoords& thread)
      : loader_(weight_loader(inputs, tile, thread)), reader_(thread.lane) {}

  template <bool kWhole>
  __device__ void load(std::uint32_t part, int block) const {
    loader_.load<kWhole>(part, block);
  }

  __device__ void read(Int8Operands& weights, std::uint32_t part) const {
#pragma unroll
    for (int step = 0; step < kMmaSteps; ++step) reader_.read(weights[step], part, step);
  }

 private:
  WeightLoader loader_;
  WeightReader reader_;
};

template Launcher launch_kernel<Format::int8, DType::int8>;

}  // namespace octavo::gpu::sm80

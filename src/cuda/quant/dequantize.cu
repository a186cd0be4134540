// Codes times scales, for any blocks and strides.
#include <algorithm>
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/element.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"
#include "numeric/integer.hpp"

namespace octavo::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kValuesPerLane = 8;
constexpr int kSegmentCols = 32 * kValuesPerLane;  // A warp's share of a row.

struct Params {
  ConstQuantized x;
  Matrix out;
  Divisor block_rows;
  Divisor block_cols;
  int segments_per_row;
};

template <class T>
__global__ void __launch_bounds__(32 * kWarps)
    dequantize_segments(const __grid_constant__ Params params) {
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  const std::int64_t segments = params.out.rows * params.segments_per_row;
  for (std::int64_t segment = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
       segment < segments; segment += std::int64_t{gridDim.x} * kWarps) {
    const int row = static_cast<int>(segment / params.segments_per_row);
    const int first =
        static_cast<int>(segment % params.segments_per_row * kSegmentCols + threadIdx.x % 32);
    const int last = static_cast<int>(params.out.cols) - 1;
    // All loads come before any store, which the compiler must otherwise assume aliases them.
    float values[kValuesPerLane];
#pragma unroll
    for (int i = 0; i < kValuesPerLane; ++i) {
      const int col = min(first + 32 * i, last);
      values[i] = static_cast<float>(decode_fp8(*element<Fp8::Code>(params.x.codes, row, col))) *
                  *element<float>(params.x.scales, params.block_rows.quotient(row),
                                  params.block_cols.quotient(col));
    }
#pragma unroll
    for (int i = 0; i < kValuesPerLane; ++i) {
      const int col = first + 32 * i;
      if (col <= last) *element<T>(params.out, row, col) = static_cast<T>(values[i]);
    }
  }
}

}  // namespace

void dequantize(const ConstQuantized& x, const Matrix& out, const Context& context) {
  const Params params{.x = x,
                      .out = out,
                      .block_rows = Divisor(static_cast<int>(x.block.rows)),
                      .block_cols = Divisor(static_cast<int>(x.block.cols)),
                      .segments_per_row = ceil_div(static_cast<int>(out.cols), kSegmentCols)};
  const std::int64_t blocks = ceil_div(out.rows * params.segments_per_row, kWarps);
  const LaunchShape shape{.blocks = static_cast<int>(std::min(blocks, kMaxExtent)),
                          .threads = 32 * kWarps};
  const DeviceScope device(context.device_index);
  with_float_type(out.dtype, [&]<class T>(T) {
    launch<dequantize_segments<T>>(params, shape, device, context.stream);
  });
}

}  // namespace octavo::gpu

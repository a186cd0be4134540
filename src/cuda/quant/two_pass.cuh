// The quantiser for long blocks, tiles and odd layouts: a thread block reads its values twice, the
// second time from cache.
#pragma once

#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/quant/block.cuh"
#include "numeric/integer.hpp"

namespace octavo::gpu::two_pass {

inline constexpr int kMaxThreads = 512;

struct Params {
  ConstMatrix x;
  Quantized out;
  QuantizeOptions options;
  int log2_threads_per_row;
};

/// Calls `visit(row, col)` for this thread's runs in block `(i, j)`.
template <int kRun, class Visit>
__device__ __forceinline__ void for_each_run(const Params& params, std::int64_t i, std::int64_t j,
                                             Visit visit) {
  const Block block = params.out.block;
  const std::int64_t row_end = min((i + 1) * block.rows, params.x.rows);
  const std::int64_t col_end = min((j + 1) * block.cols, params.x.cols);
  const int across = 1 << params.log2_threads_per_row;
  const int down = static_cast<int>(blockDim.x) >> params.log2_threads_per_row;
  const int thread = static_cast<int>(threadIdx.x);
  const int col_offset = (thread & (across - 1)) * kRun;
  const int col_step = across * kRun;
  for (std::int64_t row = i * block.rows + (thread >> params.log2_threads_per_row); row < row_end;
       row += down) {
#pragma unroll 2
    for (std::int64_t col = j * block.cols + col_offset; col < col_end; col += col_step) {
      visit(row, col);
    }
  }
}

template <class T, int kRun>
__global__ void __launch_bounds__(kMaxThreads) quantize(const __grid_constant__ Params params) {
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  const Matrix& scales = params.out.scales;
  for (std::int64_t block = blockIdx.x; block < scales.rows * scales.cols; block += gridDim.x) {
    const std::int64_t i = block / scales.cols;
    const std::int64_t j = block % scales.cols;
    float amax = 0;
    for_each_run<kRun>(params, i, j, [&](std::int64_t row, std::int64_t col) {
      amax = max_magnitude(amax, load_run<T, kRun>(element<T>(params.x, row, col)));
    });
    __syncthreads();  // Every warp has read the previous block's maxima.
    const float scale = block_scale(max_across_threads(amax), params.options);
    if (threadIdx.x == 0) *element<float>(scales, i, j) = scale;
    const Encoder encoder(scale);
    for_each_run<kRun>(params, i, j, [&](std::int64_t row, std::int64_t col) {
      store_codes(element<Fp8::Code>(params.out.codes, row, col),
                  encoder.encode(load_run<T, kRun>(element<T>(params.x, row, col))));
    });
  }
}

}  // namespace octavo::gpu::two_pass

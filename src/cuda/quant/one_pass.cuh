// The quantiser for short 1 x B blocks: a few lanes hold a block in registers.
#pragma once

#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/quant/block.cuh"
#include "numeric/integer.hpp"

namespace octavo::gpu::one_pass {

inline constexpr int kThreads = 256;
/// Two loads a thread keep 64 KB in flight on a full SM, enough to cover the memory latency.
inline constexpr int kRunsPerLane = 2;
inline constexpr int kMaxBlockCols = 32 * kRunsPerLane * kWideRun;

struct Params {
  ConstMatrix x;
  Quantized out;
  QuantizeOptions options;
  Divisor blocks_per_row;
  int blocks;
  int log2_lanes;  ///< Lanes that share a block.
};

template <class T>
__global__ void __launch_bounds__(kThreads) quantize(const __grid_constant__ Params params) {
  const int lanes = 1 << params.log2_lanes;
  const int lane = static_cast<int>(threadIdx.x) & (lanes - 1);
  const int index = static_cast<int>(blockIdx.x * (kThreads >> params.log2_lanes) +
                                     (threadIdx.x >> params.log2_lanes));
  // Lanes with no block stay for the shuffles. They read the last one, and store nothing.
  const bool exists = index < params.blocks;
  const int block = exists ? index : params.blocks - 1;
  const int row = params.blocks_per_row.quotient(block);
  const int block_in_row = params.blocks_per_row.remainder(block);
  const int block_cols = static_cast<int>(params.out.block.cols);
  const int first_col = block_in_row * block_cols;
  const int width = min(block_cols, static_cast<int>(params.x.cols) - first_col);
  // Lanes interleave, so that each instruction covers contiguous memory.
  const auto offset_of = [&](int run) { return (run * lanes + lane) * kWideRun; };

  // A run past the block's end repeats the first. That leaves amax alone, and needs no branch that
  // would make one load wait for the other.
  const T* sources[kRunsPerLane];
#pragma unroll
  for (int run = 0; run < kRunsPerLane; ++run) {
    sources[run] =
        element<T>(params.x, row, 0) + first_col + (offset_of(run) < width ? offset_of(run) : 0);
    if (blockIdx.x < kFirstWaveBlocks) ptx::prefetch_to_l2(sources[run]);
  }
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();

  Pack<float, kWideRun> runs[kRunsPerLane];
#pragma unroll
  for (int run = 0; run < kRunsPerLane; ++run) runs[run] = load_run<T, kWideRun>(sources[run]);
  float amax = 0;
#pragma unroll
  for (const auto& run : runs) amax = max_magnitude(amax, run);
  const float scale = block_scale(max_across_lanes(amax, lanes), params.options);
  if (!exists) return;

  const Encoder encoder(scale);
  Fp8::Code* codes = element<Fp8::Code>(params.out.codes, row, 0) + first_col;
#pragma unroll
  for (int run = 0; run < kRunsPerLane; ++run) {
    if (offset_of(run) < width) store_codes(codes + offset_of(run), encoder.encode(runs[run]));
  }
  if (lane == 0) *element<float>(params.out.scales, row, block_in_row) = scale;
}

}  // namespace octavo::gpu::one_pass

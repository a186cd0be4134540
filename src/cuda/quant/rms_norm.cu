// Residual, RMSNorm and quantiser. A thread block takes a row.
#include <algorithm>
#include <bit>

#include "cuda/backend.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/quant/teams.cuh"
#include "cuda/runtime/launch.hpp"
#include "numeric/activation.hpp"

namespace octavo::gpu {
namespace {

struct Params {
  RmsNormStep step;
  Teams teams;
};

/// A run of what is normalised. If there is a residual, this adds to it.
template <class T, int kRun>
__device__ __forceinline__ Pack<T, kRun> take_run(const RmsNormStep& step, std::int64_t col) {
  const auto x = *reinterpret_cast<const Pack<T, kRun>*>(run_at<T, kRun>(step.x, blockIdx.x, col));
  if (step.residual.data == nullptr) return x;
  T* residual = run_at<T, kRun>(step.residual, blockIdx.x, col);
  auto sums = load_run<T, kRun>(residual);
#pragma unroll
  for (int i = 0; i < kRun; ++i) sums.values[i] += static_cast<float>(x.values[i]);
  const auto rounded = convert_run<T>(sums);
  store_run(residual, rounded);
  return rounded;
}

template <int kRun>
__device__ __forceinline__ float add_squares(float sum, const Pack<float, kRun>& run) {
#pragma unroll
  for (const float value : run.values) sum = fmaf(value, value, sum);
  return sum;
}

__device__ __forceinline__ float sum_across_lanes(float sum) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  }
  return sum;
}

/// From each thread's sum of squares, in the order that activation.hpp states.
__device__ __forceinline__ float factor_of(const RmsNormStep& step, float sum) {
  __shared__ float of_warp[kNormSums / 32];
  const unsigned lane = threadIdx.x % 32;
  sum = sum_across_lanes(sum);
  if (lane == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();  // Also publishes the new residual to the block.
  sum = sum_across_lanes(lane < blockDim.x / 32 ? of_warp[lane] : 0);
  return inverse_rms(sum, step.x.cols, step.epsilon);
}

/// The usual case: one run to a thread, which stays in registers, and a weight of the row's type.
template <class T>
__global__ void __launch_bounds__(kNormSums, 2) in_one_pass(const __grid_constant__ Params params) {
  const RmsNormStep& step = params.step;
  const int col = static_cast<int>(threadIdx.x) * kNormRun;
  const bool exists = col < step.x.cols;
  const auto* weight = reinterpret_cast<const Pack<T, kNormRun>*>(
      run_at<T, kNormRun>(step.weight, 0, exists ? col : 0));
  if (blockIdx.x == 0) ptx::prefetch_to_l2(weight);
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();

  const Pack<T, kNormRun> gains = *weight;
  Pack<float, kNormRun> run{};
  if (exists) run = convert_run<float>(take_run<T, kNormRun>(step, col));
  const float factor = factor_of(step, add_squares(0, run));
#pragma unroll
  for (int i = 0; i < kNormRun; ++i) {
    run.values[i] = run.values[i] * factor * static_cast<float>(gains.values[i]);
  }
  const int block_cols = static_cast<int>(step.out.block.cols);
  const bool whole_row = block_cols == step.x.cols;
  const float own = exists ? max_magnitude(0, run) : 0;
  const float amax =
      whole_row ? max_across_threads(own) : max_across_lanes(own, block_cols / kNormRun);
  if (!exists) return;
  const float scale = block_scale(amax, step.options);
  store_codes(run_at<Fp8::Code, kNormRun>(step.out.codes, blockIdx.x, col),
              Encoder(scale).encode(run));
  if (col % block_cols == 0) *element<float>(step.out.scales, blockIdx.x, col / block_cols) = scale;
}

template <class T, int kRun>
struct NormalisedRow {
  const RmsNormStep& step;
  float factor;

  __device__ static bool wanted(int /*row*/) { return true; }
  __device__ static void for_each_place(int /*row*/, auto visit) { visit(blockIdx.x); }

  __device__ Pack<float, kRun> load(int /*row*/, int col) const {
    auto run = load_run<T, kRun>(step.residual.data != nullptr
                                     ? run_at<T, kRun>(step.residual, blockIdx.x, col)
                                     : run_at<T, kRun>(step.x, blockIdx.x, col));
    const auto gains = with_float_type(step.weight.dtype, [&]<class Weight>(Weight) {
      return load_run<Weight, kRun>(run_at<Weight, kRun>(step.weight, 0, col));
    });
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.values[i] = run.values[i] * factor * gains.values[i];
    return run;
  }
};

/// Any length, block and layout. The row is read again from cache.
template <class T, int kRun>
__global__ void __launch_bounds__(kNormSums, 1)
    in_two_passes(const __grid_constant__ Params params) {
  const RmsNormStep& step = params.step;
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  float sum = 0;
  for (std::int64_t first = threadIdx.x * kNormRun; first < step.x.cols;
       first += kNormSums * kNormRun) {
    for (int i = 0; i < kNormRun && first + i < step.x.cols; i += kRun) {
      sum = add_squares(sum, convert_run<float>(take_run<T, kRun>(step, first + i)));
    }
  }
  params.teams.quantize<kRun>(0, 1, NormalisedRow<T, kRun>{step, factor_of(step, sum)});
}

bool fits_one_pass(const RmsNormStep& step) {
  const auto lanes = static_cast<std::uint64_t>(step.out.block.cols / kNormRun);
  return step.x.cols <= kNormSums * kNormRun && step.weight.dtype == step.x.dtype &&
         (step.out.block.cols == step.x.cols || (std::has_single_bit(lanes) && lanes <= 32));
}

}  // namespace

void run(const RmsNormStep& step, const Context& context) {
  const DeviceScope device(context.device_index);
  const bool wide = has_wide_runs(step.x, step.out, kNormRun) &&
                    has_aligned_rows(step.weight, 16) &&
                    (step.residual.data == nullptr || has_aligned_rows(step.residual, 16));
  const std::int64_t runs = round_up(ceil_div(step.x.cols, kNormRun), 32);
  const LaunchShape shape{.blocks = static_cast<int>(step.x.rows),
                          .threads = static_cast<int>(std::min<std::int64_t>(runs, kNormSums))};
  with_runs<kNormRun>(step.x.dtype, wide, [&]<class T, int kRun> {
    const Params params{step, Teams(step.out, step.options, kRun, shape.threads)};
    if (wide && fits_one_pass(step))
      return launch<in_one_pass<T>>(params, shape, device, context.stream);
    launch<in_two_passes<T, kRun>>(params, shape, device, context.stream);
  });
}

}  // namespace octavo::gpu

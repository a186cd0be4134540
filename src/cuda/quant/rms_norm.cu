// Residual, RMSNorm and quantiser. A thread block takes a row.
#include <bit>

#include "cuda/backend.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/quant/rows.cuh"
#include "cuda/quant/teams.cuh"
#include "cuda/runtime/launch.hpp"
#include "numeric/activation.hpp"

namespace octavo::gpu {
namespace {

struct Params {
  RmsNormStep step;
  Teams teams;
};

/// The usual case: one run to a thread, which stays in registers, and a weight of the row's type.
template <class T>
__global__ void __launch_bounds__(kNormSums, 2) in_one_pass(const __grid_constant__ Params params) {
  const RmsNormStep& step = params.step;
  const int col = static_cast<int>(threadIdx.x) * kNormRun;
  const bool exists = col < step.source.x.cols;
  const auto* weight = reinterpret_cast<const Pack<T, kNormRun>*>(
      run_at<T, kNormRun>(step.source.weight, 0, exists ? col : 0));
  if (blockIdx.x == 0) ptx::prefetch_to_l2(weight);
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();

  const Pack<T, kNormRun> gains = *weight;
  Pack<float, kNormRun> run{};
  if (exists) run = convert_run<float>(take_run<T, kNormRun>(step.source, col));
  const float factor = factor_of(step.source, add_squares(0, run));
#pragma unroll
  for (int i = 0; i < kNormRun; ++i) {
    run.values[i] = run.values[i] * factor * static_cast<float>(gains.values[i]);
  }
  const int block_cols = static_cast<int>(step.out.block.cols);
  const bool whole_row = block_cols == step.source.x.cols;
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
struct OwnRow {
  NormedRow<T, kRun> values;

  __device__ static bool wanted(int /*row*/) { return true; }
  __device__ static void for_each_place(int /*row*/, auto visit) { visit(blockIdx.x); }
  __device__ Pack<float, kRun> load(int /*row*/, int col) const { return values.load(col); }
};

/// Any length, block and layout.
template <class T, int kRun>
__global__ void __launch_bounds__(kNormSums, 1)
    in_two_passes(const __grid_constant__ Params params) {
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  params.teams.quantize<kRun>(0, 1, OwnRow<T, kRun>{NormedRow<T, kRun>(params.step.source)});
}

bool fits_one_pass(const RmsNormStep& step) {
  const auto lanes = static_cast<std::uint64_t>(step.out.block.cols / kNormRun);
  return step.source.x.cols <= kNormSums * kNormRun &&
         step.source.weight.dtype == step.source.x.dtype &&
         (step.out.block.cols == step.source.x.cols || (std::has_single_bit(lanes) && lanes <= 32));
}

}  // namespace

void run(const RmsNormStep& step, const Context& context) {
  const DeviceScope device(context.device_index);
  const bool wide = has_wide_runs(step.source.x, step.out, kNormRun) && is_aligned(step.source);
  const LaunchShape shape = block_for_each_row(step.out.codes);
  with_runs<kNormRun>(step.source.x.dtype, wide, [&]<class T, int kRun> {
    const Params params{step, Teams(step.out, step.options, kRun, shape.threads)};
    if (wide && fits_one_pass(step))
      return launch<in_one_pass<T>>(params, shape, device, context.stream);
    launch<in_two_passes<T, kRun>>(params, shape, device, context.stream);
  });
}

}  // namespace octavo::gpu

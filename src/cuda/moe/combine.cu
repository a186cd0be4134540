// Adds up each token's weighted rows. One thread makes each sum, in the order of the choices.
#include <algorithm>

#include "cuda/backend.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/quant/block.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/warp.cuh"
#include "numeric/integer.hpp"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kInFlight = 8;  // Rows that a thread loads at once.

struct Params {
  CombineStep step;
  Divisor blocks_per_token;
};

template <class T, int kRun>
__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ Params params) {
  const CombineStep& step = params.step;
  const int choices = static_cast<int>(step.weights.cols);
  const int token = params.blocks_per_token.quotient(static_cast<int>(blockIdx.x));
  const std::int64_t col =
      (std::int64_t{params.blocks_per_token.remainder(static_cast<int>(blockIdx.x))} * kThreads +
       threadIdx.x) *
      kRun;
  const bool exists = col < step.out.cols;  // Other lanes stay for the shuffles.
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();

  Pack<float, kRun> sums{};
  for (int first = 0; first < choices; first += kInFlight) {
    // Each of the first lanes reads one choice for the whole warp.
    const int choice = first + WarpLanes::index() % kInFlight;
    const int own_row = choice < choices ? step.rows[token * choices + choice] : -1;
    const float own_weight = load_float(step.weights, token, min(choice, choices - 1));
    Pack<T, kRun> runs[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = WarpLanes::from(i, own_row);
      if (exists && row >= 0) {
        runs[i] = *reinterpret_cast<const Pack<T, kRun>*>(run_at<T, kRun>(step.products, row, col));
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = WarpLanes::from(i, own_row < 0 ? 0 : own_weight);
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        sums.values[j] = fmaf(static_cast<float>(runs[i].values[j]), weight, sums.values[j]);
      }
    }
  }
  if (exists) store_run(element<T>(step.out, token, col), convert_run<T>(sums));
}

}  // namespace

void run(const CombineStep& step, const Context& context) {
  const DeviceScope device(context.device_index);
  const Matrix& out = step.out;
  const bool wide =
      out.cols % kWideRun == 0 && has_aligned_rows(out, 16) && has_aligned_rows(step.products, 16);
  with_runs<kWideRun>(out.dtype, wide, [&]<class T, int kRun> {
    const int blocks_per_token = ceil_div(static_cast<int>(out.cols), kThreads * kRun);
    const LaunchShape shape{.blocks = static_cast<int>(out.rows) * blocks_per_token,
                            .threads = kThreads};
    launch<combine<T, kRun>>(Params{step, Divisor(blocks_per_token)}, shape, device,
                             context.stream);
  });
}

}  // namespace octavo::gpu

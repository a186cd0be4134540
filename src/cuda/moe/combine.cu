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
  Divisor blocks_per_row;
  Divisor top_k;
};

/// One term of a row's sum. As it is made, it adds nothing.
struct Term {
  int row = -1;
  int expert = -1;  ///< Only where there is a bias.
  float factor = 0;
};

__device__ __forceinline__ Term term_at(const Params& params, int index) {
  const SortedChoices& choices = params.step.choices;
  const int token = params.top_k.quotient(index);
  const int choice = params.top_k.remainder(index);
  const int row = choices.rows[index];
  const float factor = choices.output_factor(load_float(choices.weights, token, choice));
  return {.row = row,
          .expert = params.step.bias.data != nullptr ? choices.expert_of(token, choice) : -1,
          .factor = row < 0 ? 0 : factor};
}

template <class T, int kRun>
__global__ void __launch_bounds__(kThreads) combine(const __grid_constant__ Params params) {
  const CombineStep& step = params.step;
  const int out_row = params.blocks_per_row.quotient(static_cast<int>(blockIdx.x));
  const std::int64_t col =
      (std::int64_t{params.blocks_per_row.remainder(static_cast<int>(blockIdx.x))} * kThreads +
       threadIdx.x) *
      kRun;
  const bool exists = col < step.out.cols;  // Other lanes stay for the shuffles.
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();

  Pack<float, kRun> sums{};
  for (int first = 0; first < step.terms; first += kInFlight) {
    // Each of the first lanes reads one term for the whole warp.
    const int term = first + WarpLanes::index() % kInFlight;
    const Term own = term < step.terms ? term_at(params, out_row * step.terms + term) : Term{};
    Pack<T, kRun> runs[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int row = WarpLanes::from(i, own.row);
      if (exists && row >= 0) {
        runs[i] = *reinterpret_cast<const Pack<T, kRun>*>(run_at<T, kRun>(step.products, row, col));
      }
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float factor = WarpLanes::from(i, own.factor);
      const int expert = WarpLanes::from(i, own.expert);
      Pack<float, kRun> bias{};
      if (exists && expert >= 0) bias = load_floats<kRun>(step.bias, expert, col);
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const float result = static_cast<float>(runs[i].values[j]) + bias.values[j];
        sums.values[j] = fmaf(result, factor, sums.values[j]);
      }
    }
  }
  if (exists) store_floats(step.out, out_row, col, sums);
}

template <int kRun>
void launch_combine(const CombineStep& step, const DeviceScope& device, void* stream) {
  const int blocks_per_row = ceil_div(static_cast<int>(step.out.cols), kThreads * kRun);
  const Params params{step, Divisor(blocks_per_row), Divisor(std::max(step.choices.top_k(), 1))};
  const LaunchShape shape{.blocks = static_cast<int>(step.out.rows) * blocks_per_row,
                          .threads = kThreads};
  if (step.products.dtype == DType::bf16) {
    launch<combine<__nv_bfloat16, kRun>>(params, shape, device, stream);
  } else {
    launch<combine<float, kRun>>(params, shape, device, stream);
  }
}

}  // namespace

void run(const CombineStep& step, const Context& context) {
  const DeviceScope device(context.device_index);
  if (step.out.cols % kWideRun == 0 && has_aligned_rows(step.out, 16) &&
      has_aligned_rows(step.products, 16) && has_aligned_rows(step.bias, 16)) {
    launch_combine<kWideRun>(step, device, context.stream);
  } else {
    launch_combine<1>(step, device, context.stream);
  }
}

}  // namespace octavo::gpu

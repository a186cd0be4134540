// Sorts the choices by expert, and quantises or copies each token into all of its rows.
//
// Every block counts all the choices for itself, which costs less than a launch to share the
// counts. The order of an expert's rows may vary, but no result depends on it.
#include <algorithm>

#include "cuda/backend.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/quant/teams.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/warp.cuh"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 1024;

struct Params {
  DispatchStep step;
  Teams teams;
  Divisor choices;
  int tokens_per_block;
  bool is_wide;
};

/// Calls `visit(index, expert)` for this thread's share of the choices of some tokens.
template <class Visit>
__device__ __forceinline__ void for_each_choice(const Params& params, int first_token,
                                                int end_token, Visit visit) {
  constexpr int kInFlight = 4;
  const Divisor& choices = params.choices;
  const int end = end_token * choices.value();
  for (int first = first_token * choices.value() + static_cast<int>(threadIdx.x); first < end;
       first += kInFlight * kThreads) {
    int experts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int index = min(first + i * kThreads, end - 1);
      experts[i] = params.step.choices.expert_of(choices.quotient(index), choices.remainder(index));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kThreads < end) visit(first + i * kThreads, experts[i]);
    }
  }
}

/// One warp turns counts into starts, a stretch to each lane. Block 0 publishes them.
__device__ __forceinline__ void find_starts(const SortedChoices& sorted, int* counts) {
  const int stretch = ceil_div(sorted.experts + 1, WarpLanes::kCount);
  const int first = WarpLanes::index() * stretch;
  const int end = min(first + stretch, sorted.experts + 1);
  int own = 0;
  for (int expert = first; expert < end; ++expert) own += counts[expert];
  int start = WarpLanes::running_sum(own) - own;
  for (int expert = first; expert < end; ++expert) {
    const int count = counts[expert];
    counts[expert] = start;
    if (blockIdx.x == 0) sorted.offsets[expert] = start;
    start += count;
  }
}

/// Gives rows to the choices of this block's tokens, after those of all earlier tokens.
__device__ __forceinline__ void place_rows(const Params& params, int first_token, int end_token) {
  extern __shared__ int next_row[];
  const SortedChoices& sorted = params.step.choices;
  const auto take_row = [&](int, int expert) {
    return expert < 0 ? -1 : atomicAdd(&next_row[expert], 1);
  };
  for (int i = static_cast<int>(threadIdx.x); i <= sorted.experts; i += kThreads) next_row[i] = 0;
  __syncthreads();
  for_each_choice(params, 0, static_cast<int>(sorted.ids.rows), take_row);
  __syncthreads();
  if (threadIdx.x < WarpLanes::kCount) find_starts(sorted, next_row);
  __syncthreads();
  for_each_choice(params, 0, first_token, take_row);
  __syncthreads();
  for_each_choice(params, first_token, end_token,
                  [&](int index, int expert) { sorted.rows[index] = take_row(index, expert); });
  __syncthreads();  // Other threads store to these rows.
}

template <class T, int kRun>
struct ScatteredRows {
  const Params& params;
  int first_token;

  __device__ static bool wanted(int /*token*/) { return true; }

  __device__ Pack<float, kRun> load(int token, int col) const {
    return load_run<T, kRun>(run_at<T, kRun>(params.step.x.codes, first_token + token, col));
  }

  /// Several rows are read before any is stored to, or each store would hold up the next read.
  __device__ void for_each_place(int token, auto visit) const {
    constexpr int kAtOnce = 4;
    const int choices = params.choices.value();
    const std::int32_t* rows = params.step.choices.rows + (first_token + token) * choices;
#pragma unroll 1
    for (int first = 0; first < choices; first += kAtOnce) {
      int places[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) places[i] = first + i < choices ? rows[first + i] : -1;
#pragma unroll
      for (const int place : places) {
        if (place >= 0) visit(place);
      }
    }
  }
};

template <class T, int kRun>
__global__ void __launch_bounds__(kThreads, 1) dispatch(const __grid_constant__ Params params) {
  const ConstMatrix& x = params.step.x.codes;
  const int first_token = static_cast<int>(blockIdx.x) * params.tokens_per_block;
  const int tokens = min(params.tokens_per_block, static_cast<int>(x.rows) - first_token);
  // The first values arrive while the block sorts.
  if (const int col = static_cast<int>(threadIdx.x) * kRun; col < x.cols) {
    ptx::prefetch_to_l2(element<T>(x, first_token, col));
  }
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  place_rows(params, first_token, first_token + tokens);
  params.teams.quantize_or_round<kRun>(0, tokens, ScatteredRows<T, kRun>{params, first_token});
}

/// A warp copies one row to another, a run to each lane at a time.
template <class T, int kRun>
__device__ __forceinline__ void copy_row(const ConstMatrix& source, int from, const Matrix& out,
                                         int to) {
  for (std::int64_t col = WarpLanes::index() * kRun; col < source.cols;
       col += WarpLanes::kCount * kRun) {
    store_run(run_at<T, kRun>(out, to, col),
              *reinterpret_cast<const Pack<T, kRun>*>(run_at<T, kRun>(source, from, col)));
  }
}

/// For tokens that are quantised already. A warp takes each choice.
__global__ void __launch_bounds__(kThreads, 1)
    dispatch_codes(const __grid_constant__ Params params) {
  const auto& [x, sorted, out] = params.step;
  const int first_token = static_cast<int>(blockIdx.x) * params.tokens_per_block;
  const int end_token = min(first_token + params.tokens_per_block, static_cast<int>(x.codes.rows));
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  place_rows(params, first_token, end_token);
  for (int index = first_token * sorted.top_k() + static_cast<int>(threadIdx.x) / WarpLanes::kCount;
       index < end_token * sorted.top_k(); index += kThreads / WarpLanes::kCount) {
    const int token = params.choices.quotient(index);
    const int row = sorted.rows[index];
    if (row < 0) continue;
    if (params.is_wide) {
      copy_row<Fp8::Code, Teams::kWideRun>(x.codes, token, out.codes, row);
    } else {
      copy_row<Fp8::Code, 1>(x.codes, token, out.codes, row);
    }
    copy_row<float, 1>(x.scales, token, out.scales, row);
  }
}

}  // namespace

void run(const DispatchStep& step, const Context& context) {
  const DeviceScope device(context.device_index);
  const ConstMatrix& x = step.x.codes;
  const int tokens = static_cast<int>(x.rows);
  const bool is_wide = has_wide_runs(x, step.out, Teams::kWideRun);
  const Params params{.step = step,
                      .teams = Teams(step.out, {}, is_wide ? Teams::kWideRun : 1, kThreads),
                      .choices = Divisor(step.choices.top_k()),
                      .tokens_per_block = ceil_div(tokens, target_of(device.index()).sm_count),
                      .is_wide = is_wide};
  const LaunchShape shape{
      .blocks = ceil_div(tokens, params.tokens_per_block),
      .threads = kThreads,
      .shared_bytes = (step.choices.experts + 1) * static_cast<int>(sizeof(int))};
  if (has_codes(step.x)) {
    launch<dispatch_codes>(params, shape, device, context.stream);
    return;
  }
  with_runs<Teams::kWideRun>(x.dtype, is_wide, [&]<class T, int kRun> {
    launch<dispatch<T, kRun>>(params, shape, device, context.stream);
  });
}

}  // namespace octavo::gpu

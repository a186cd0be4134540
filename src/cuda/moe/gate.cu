// Finishes each choice's first product, passes it through the gate, and quantises or rounds it.
#include <algorithm>

#include "cuda/backend.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/quant/teams.cuh"
#include "cuda/runtime/launch.hpp"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kResident = 3;

struct Params {
  GateStep step;
  Teams teams;
  Divisor top_k;
};

/// The two runs of a row that make one run of hidden values, as they lie in memory.
template <int kRun>
__device__ __forceinline__ Pack<float, 2 * kRun> load_both(const GateStep& step,
                                                           const ConstMatrix& matrix, int row,
                                                           int col) {
  const std::int64_t first = step.gate.gate_row(col);
  const std::int64_t second = step.gate.layout == Gate::Layout::interleaved
                                  ? first + kRun
                                  : step.gate.up_row(col, step.out.codes.cols);
  return with_float_type(matrix.dtype, [&]<class T>(T) {
    const Pack<float, kRun> runs[] = {load_run<T, kRun>(run_at<T, kRun>(matrix, row, first)),
                                      load_run<T, kRun>(run_at<T, kRun>(matrix, row, second))};
    return bit_cast<Pack<float, 2 * kRun>>(runs);
  });
}

/// A row for each choice's index.
template <int kRun>
struct GatedChoices {
  const Params& params;

  __device__ bool wanted(int index) const { return params.step.choices.rows[index] >= 0; }

  __device__ Pack<float, kRun> load(int index, int col) const {
    const GateStep& step = params.step;
    const auto both = finished(index, col);
    const bool is_interleaved = step.gate.layout == Gate::Layout::interleaved;
    Pack<float, kRun> run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      run.values[i] = step.gate(is_interleaved ? both.values[2 * i] : both.values[i],
                                is_interleaved ? both.values[2 * i + 1] : both.values[kRun + i]);
    }
    return run;
  }

  __device__ void for_each_place(int index, auto visit) const {
    visit(params.step.choices.rows[index]);
  }

 private:
  __device__ Pack<float, 2 * kRun> finished(int index, int col) const {
    const GateStep& step = params.step;
    const SortedChoices& choices = step.choices;
    auto both = load_both<kRun>(step, step.products, choices.rows[index], col);
    if (!choices.weighs_inputs && step.bias.data == nullptr) return both;
    const int token = params.top_k.quotient(index);
    const int choice = params.top_k.remainder(index);
    const float factor = choices.input_factor(load_float(choices.weights, token, choice));
    Pack<float, 2 * kRun> bias{};
    if (step.bias.data != nullptr) {
      bias = load_both<kRun>(step, step.bias, choices.expert_of(token, choice), col);
    }
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i)
      both.values[i] = fmaf(both.values[i], factor, bias.values[i]);
    return both;
  }
};

template <int kRun>
__global__ void __launch_bounds__(kThreads, kResident)
    apply_gate(const __grid_constant__ Params params) {
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  params.teams.quantize_or_round<kRun>(static_cast<int>(blockIdx.x), params.step.choices.count(),
                                       GatedChoices<kRun>{params});
}

template <int kRun>
void launch_gate(const GateStep& step, const DeviceScope& device, void* stream) {
  // One wave of blocks that loop, so that a choice that is not local costs a step and not a block.
  const std::int64_t needed = Teams::largest_crew(step.out, kRun, kThreads);
  const int blocks = static_cast<int>(
      std::min<std::int64_t>(needed, kResident * target_of(device.index()).sm_count));
  const Params params{step, Teams(step.out, {}, kRun, kThreads, blocks),
                      Divisor(step.choices.top_k())};
  launch<apply_gate<kRun>>(params, {.blocks = blocks, .threads = kThreads}, device, stream);
}

}  // namespace

void run(const GateStep& step, const Context& context) {
  const DeviceScope device(context.device_index);
  if (has_wide_runs(step.products, step.out) && has_aligned_rows(step.bias, 16)) {
    launch_gate<kWideRun>(step, device, context.stream);
  } else {
    launch_gate<1>(step, device, context.stream);
  }
}

}  // namespace octavo::gpu

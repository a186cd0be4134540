// SiLU(gate) * up, quantised.
#include <algorithm>

#include "cuda/backend.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/quant/rows.cuh"
#include "cuda/quant/teams.cuh"
#include "cuda/runtime/launch.hpp"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kResident = 3;

struct Params {
  SiluMulStep step;
  Teams teams;
  Divisor capacity;
};

template <class T, int kRun>
struct GatedRows {
  const Params& params;

  __device__ bool wanted(int row) const {
    const ConstMatrix& counts = params.step.counts;
    return counts.data == nullptr ||
           params.capacity.remainder(row) < load_index(counts, 0, params.capacity.quotient(row));
  }

  __device__ Pack<float, kRun> load(int row, int col) const {
    return gated_run<T, kRun>(params.step.source, row, col);
  }

  __device__ static void for_each_place(int row, auto visit) { visit(row); }
};

template <class T, int kRun>
__global__ void __launch_bounds__(kThreads, kResident)
    silu_mul_quantize(const __grid_constant__ Params params) {
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  params.teams.quantize<kRun>(static_cast<int>(blockIdx.x),
                              static_cast<int>(params.step.source.gate_up.rows),
                              GatedRows<T, kRun>{params});
}

}  // namespace

void run(const SiluMulStep& step, const Context& context) {
  const DeviceScope device(context.device_index);
  const Quantized& out = step.out;
  const bool wide = has_wide_runs(step.source.gate_up, out, Teams::kWideRun);
  with_runs<Teams::kWideRun>(step.source.gate_up.dtype, wide, [&]<class T, int kRun> {
    // One wave of blocks that loop, so that a row beyond its count costs a step and not a block.
    const std::int64_t needed = Teams::largest_crew(out, kRun, kThreads);
    const int blocks = static_cast<int>(
        std::min<std::int64_t>(needed, kResident * target_of(device.index()).sm_count));
    const Params params{.step = step,
                        .teams = Teams(out, step.options, kRun, kThreads, blocks),
                        .capacity = Divisor(static_cast<int>(
                            out.codes.rows / std::max<std::int64_t>(step.counts.cols, 1)))};
    launch<silu_mul_quantize<T, kRun>>(params, {.blocks = blocks, .threads = kThreads}, device,
                                       context.stream);
  });
}

}  // namespace octavo::gpu

// The INT8 quantisers. A thread block takes a row, and each thread keeps its first values in
// registers. Only in a long row has it any others, and those it computes twice.
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/quant/int8.cuh"
#include "cuda/quant/rows.cuh"
#include "numeric/int8.hpp"

namespace octavo::gpu {
namespace {

/// Each gives a function from a column to the run of values that starts there.
template <class T, int kRun>
__device__ __forceinline__ auto row_of(const ConstMatrix& x) {
  return [&](int col) { return load_run<T, kRun>(run_at<T, kRun>(x, blockIdx.x, col)); };
}

template <class T, int kRun>
__device__ __forceinline__ auto row_of(const Gating& source) {
  return [&](int col) { return gated_run<T, kRun>(source, blockIdx.x, col); };
}

template <class T, int kRun>
__device__ __forceinline__ auto row_of(const Norming& source) {
  return [row = NormedRow<T, kRun>(source)](int col) { return row.load(col); };
}

template <class Source, class T, int kRun>
__global__ void __launch_bounds__(kNormSums, std::is_same_v<Source, Gating> ? 1 : 2)
    quantize_rows(const __grid_constant__ Int8Step<Source> step) {
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  const Int8Rows& out = step.out;
  const auto load = row_of<T, kRun>(step.source);
  const int own_col = static_cast<int>(threadIdx.x) * kNormRun;
  constexpr int kKeptTurns = kRun == kNormRun ? 1 : 0;
  const bool keeps = kKeptTurns > 0 && own_col < out.codes.cols;

  float amax = 0;
  float sum = 0;
  const auto measure = [&](const Pack<float, kRun>& run) {
    amax = max_magnitude(amax, run);
#pragma unroll
    for (const float value : run.values)
      sum = __fadd_rn(sum, value);  // Never fused with a product.
  };
  Pack<float, kRun> kept{};
  if (keeps) kept = load(own_col);
  measure(kept);
  for_each_own_run<kRun>(out.codes.cols, kKeptTurns, [&](int col) { measure(load(col)); });

  const float exact = int8::row_scale(max_across_threads(amax), step.floor, out.scales.dtype);
  const float scale = with_float_type(out.scales.dtype, [&]<class Stored>(Stored) {
    return static_cast<float>(static_cast<Stored>(exact));
  });
  const Encoder encoder(scale);
  const auto store = [&](int col, const Pack<float, kRun>& run) {
    store_codes(run_at<std::uint8_t, kRun>(out.codes, blockIdx.x, col), encode_int8(run, encoder));
  };
  if (keeps) store(own_col, kept);
  for_each_own_run<kRun>(out.codes.cols, kKeptTurns, [&](int col) { store(col, load(col)); });
  if (threadIdx.x == 0) store_float(out.scales, blockIdx.x, 0, scale);
  if (out.sums.data == nullptr) return;
  sum = sum_across_threads(sum);
  if (threadIdx.x == 0) store_float(out.sums, blockIdx.x, 0, sum);
}

template <class Source>
void launch_rows(const Int8Step<Source>& step, DType dtype, bool aligned, const Context& context) {
  const DeviceScope device(context.device_index);
  const Matrix& codes = step.out.codes;
  const bool wide = aligned && codes.cols % kNormRun == 0 && has_aligned_rows(codes, kNormRun);
  with_runs<kNormRun>(dtype, wide, [&]<class T, int kRun> {
    launch<quantize_rows<Source, T, kRun>>(step, block_for_each_row(codes), device, context.stream);
  });
}

}  // namespace

void run(const Int8Step<ConstMatrix>& step, const Context& context) {
  launch_rows(step, step.source.dtype, has_aligned_rows(step.source, 16), context);
}

void run(const Int8Step<Gating>& step, const Context& context) {
  launch_rows(step, step.source.gate_up.dtype, has_aligned_rows(step.source.gate_up, 16), context);
}

void run(const Int8Step<Norming>& step, const Context& context) {
  launch_rows(step, step.source.x.dtype, is_aligned(step.source), context);
}

}  // namespace octavo::gpu

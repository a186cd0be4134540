// The quantiser for rows that have one scale, in FP8 or INT8. A thread block takes a row, and keeps
// it in registers while it finds the scale. Only the end of a very long row is loaded twice.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cuda/backend.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/quant/int8.cuh"
#include "cuda/quant/paired_run.cuh"
#include "cuda/quant/rows.cuh"
#include "cuda/warp.cuh"

namespace octavo::gpu::whole_row {

/// `Output` is the format. It has the matrices `codes` and `scales`, and these functions:
///   scale_for(amax)            the row's scale, as it will be stored
///   encode(run, encoder)       a run's codes
/// An INT8 one also has `sums`, with null data if they are not wanted.
template <class Source, class Output>
struct Params {
  Source source;
  Output out;
};

/// Each gives a function from a column to the run of values that starts there. They are called
/// while the preceding kernel may still run, so that less is left to do once it has ended.
template <class T, int kRun>
__device__ __forceinline__ auto row_of(const ConstMatrix& x) {
  const T* row = kept(element<T>(x, blockIdx.x, 0));
  if (kRun > 1 && blockIdx.x < kFirstWaveBlocks) {
    for_each_own_run<kRun>(x.cols, 0, [&](int col) { ptx::prefetch_to_l2(row + col); });
  }
  return [row, step = kRun > 1 ? 1 : x.col_stride](int col) {
    const T* first = row + col * step;
    if constexpr (sizeof(T) == 2 && kRun == kNormRun) {
      return *reinterpret_cast<const PairedRun<T>*>(first);
    } else {
      return load_run<T, kRun>(first);
    }
  };
}

template <class T, int kRun>
__device__ __forceinline__ auto row_of(const Gating& source) {
  return [&](int col) { return gated_run<T, kRun>(source, blockIdx.x, col); };
}

template <class T, int kRun>
__device__ __forceinline__ auto row_of(const Norming& source) {
  // Making the row reads it.
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  return [row = NormedRow<T, kRun>(source)](int col) { return row.load(col); };
}

template <class Source>
inline constexpr bool kIsPlain = std::is_same_v<Source, ConstMatrix>;

/// The runs that a thread keeps. Plain ones may fill half of its 64 registers, which holds a row of
/// 32,768 16-bit values. Computing a run takes those registers itself.
template <class Source, class T>
inline constexpr int kKeptRuns = kIsPlain<Source> ? 128 / sizeof(Pack<T, kNormRun>) : 1;

template <class Source, class Output, class T, int kRun>
__global__ void __launch_bounds__(kNormSums, std::is_same_v<Source, Gating> ? 1 : 2)
    quantize(const __grid_constant__ Params<Source, Output> params) {
  constexpr int kKept = kRun == kNormRun ? kKeptRuns<Source, T> : 0;
  const Output& out = params.out;
  const int cols = static_cast<int>(out.codes.cols);
  const auto for_each_kept = [&](auto visit) {
#pragma unroll
    for (int turn = 0; turn < kKept; ++turn) {
      const int col = static_cast<int>(turn * blockDim.x + threadIdx.x) * kNormRun;
      if (col < cols) visit(turn, col);
    }
  };
  const auto load = row_of<T, kRun>(params.source);
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();

  // Every load starts before any is used, so the row costs one trip to memory.
  decltype(load(0)) runs[kKept > 0 ? kKept : 1];
  for_each_kept([&](int turn, int col) { runs[turn] = load(col); });
  float amax = 0;
  for_each_kept([&](int turn, int) { amax = max_magnitude(amax, runs[turn]); });
  for_each_own_run<kRun>(cols, kKept, [&](int col) { amax = max_magnitude(amax, load(col)); });

  const float scale = out.scale_for(max_across_threads(amax));
  const Encoder encoder(scale);
  constexpr bool kHasSums = requires { out.sums; };
  int sum = 0;
  const auto store = [&](int col, const Pack<float, kRun>& run) {
    const auto codes = out.encode(run, encoder);
    store_codes(run_at<std::uint8_t, kRun>(out.codes, blockIdx.x, col), codes);
    if constexpr (kHasSums) sum = add_codes(sum, codes);
  };
  // The rare scale that needs true division starts the row afresh, which keeps that long code out
  // of the unrolled loop.
  const bool is_usual = ScaleReciprocal::handles(scale);
  if (is_usual) for_each_kept([&](int turn, int col) { store(col, widened(runs[turn])); });
  for_each_own_run<kRun>(cols, is_usual ? kKept : 0,
                         [&](int col) { store(col, widened(load(col))); });
  if (threadIdx.x == 0) store_float(out.scales, blockIdx.x, 0, scale);
  if constexpr (kHasSums) {
    if (out.sums.data == nullptr) return;
    const auto total = sum_across_threads<std::int64_t>(sum);
    if (threadIdx.x == 0) store_float(out.sums, blockIdx.x, 0, int8::row_sum(total, scale));
  }
}

/// Whether the codes can be stored in runs of `kNormRun`.
inline bool takes_runs(const Matrix& codes) {
  return codes.cols % kNormRun == 0 && has_aligned_rows(codes, kNormRun);
}

/// A few rows finish soonest with a thread for each run. When that is more threads than the device
/// holds, each takes several runs, so that more bytes are in flight.
template <class T, int kRun, class Source, class Output>
void launch_rows(const Source& source, const Output& out, const DeviceScope& device, void* stream) {
  LaunchShape shape = block_for_each_row(out.codes);
  if (kIsPlain<Source> && kRun == kNormRun) {
    const int resident = 2 * kNormSums * target_of(device.index()).sm_count;
    const int fewest = ceil_div(static_cast<int>(out.codes.cols), kKeptRuns<Source, T> * kNormRun);
    const int threads = std::max({resident / shape.blocks / 32 * 32, round_up(fewest, 32), 32});
    shape.threads = std::min(shape.threads, threads);
  }
  launch<quantize<Source, Output, T, kRun>>(Params<Source, Output>{source, out}, shape, device,
                                            stream);
}

}  // namespace octavo::gpu::whole_row

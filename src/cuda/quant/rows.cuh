// The values that the fused quantisers compute, and sums over a row in the order that
// activation.hpp states. Unless a row is named, it is the one with this thread block's index.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/quant/block.cuh"
#include "cuda/runtime/launch.hpp"
#include "numeric/activation.hpp"
#include "numeric/integer.hpp"
#include "plan/steps.hpp"

namespace octavo::gpu {

/// With these threads, each makes one of the running sums.
inline LaunchShape block_for_each_row(const Matrix& out) {
  const std::int64_t runs = round_up(ceil_div(out.cols, kNormRun), 32);
  return {.blocks = static_cast<int>(out.rows),
          .threads = static_cast<int>(std::clamp<std::int64_t>(runs, 32, kNormSums))};
}

/// Calls `visit(col)` for this thread's runs, from its `first_turn` of `kNormRun` values on.
template <int kRun, class Visit>
__device__ __forceinline__ void for_each_own_run(std::int64_t cols, int first_turn, Visit visit) {
#pragma unroll 1
  for (std::int64_t first = (first_turn * blockDim.x + threadIdx.x) * kNormRun; first < cols;
       first += blockDim.x * kNormRun) {
#pragma unroll 1
    for (int i = 0; i < kNormRun && first + i < cols; i += kRun) visit(static_cast<int>(first) + i);
  }
}

template <class Sum>
__device__ __forceinline__ Sum sum_across_lanes(Sum sum) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    sum += __shfl_xor_sync(kAllLanes, sum, distance);
  return sum;
}

/// A second call must follow another barrier.
template <class Sum>
__device__ __forceinline__ Sum sum_across_threads(Sum sum) {
  __shared__ Sum of_warp[kNormSums / 32];
  const unsigned lane = threadIdx.x % 32;
  sum = sum_across_lanes(sum);
  if (lane == 0) of_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  return sum_across_lanes(lane < blockDim.x / 32 ? of_warp[lane] : Sum{0});
}

template <class T, int kRun>
__device__ __forceinline__ Pack<float, kRun> gated_run(const Gating& source, std::int64_t row,
                                                       int col) {
  auto gate = load_run<T, kRun>(run_at<T, kRun>(source.gate_up, row, col));
  auto up = load_run<T, kRun>(run_at<T, kRun>(source.gate_up, row, source.gate_up.cols / 2 + col));
  if (source.limit > 0) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      gate.values[i] = at_most(gate.values[i], source.limit);
      up.values[i] = within(up.values[i], source.limit);
    }
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) up.values[i] *= silu(gate.values[i]);
  return up;
}

inline bool is_aligned(const Norming& source) {
  return has_aligned_rows(source.x, 16) && has_aligned_rows(source.weight, 16) &&
         (source.residual.data == nullptr || has_aligned_rows(source.residual, 16));
}

/// A run of what is normalised. If there is a residual, this adds to it.
template <class T, int kRun>
__device__ __forceinline__ Pack<T, kRun> take_run(const Norming& source, std::int64_t col) {
  const auto x =
      *reinterpret_cast<const Pack<T, kRun>*>(run_at<T, kRun>(source.x, blockIdx.x, col));
  if (source.residual.data == nullptr) return x;
  T* residual = run_at<T, kRun>(source.residual, blockIdx.x, col);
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

/// From each thread's sum of squares. Its barrier also publishes the new residual to the block.
__device__ __forceinline__ float factor_of(const Norming& source, float squares) {
  return inverse_rms(sum_across_threads(squares), source.x.cols, source.epsilon);
}

/// Making one reads the row. `load` reads it again, from cache.
template <class T, int kRun>
class NormedRow {
 public:
  __device__ explicit NormedRow(const Norming& source) : source_(source) {
    float squares = 0;
    for_each_own_run<kRun>(source.x.cols, 0, [&](int col) {
      squares = add_squares(squares, convert_run<float>(take_run<T, kRun>(source, col)));
    });
    factor_ = factor_of(source, squares);
  }

  __device__ Pack<float, kRun> load(int col) const {
    auto run = load_run<T, kRun>(source_.residual.data != nullptr
                                     ? run_at<T, kRun>(source_.residual, blockIdx.x, col)
                                     : run_at<T, kRun>(source_.x, blockIdx.x, col));
    const auto gains = with_float_type(source_.weight.dtype, [&]<class Weight>(Weight) {
      return load_run<Weight, kRun>(run_at<Weight, kRun>(source_.weight, 0, col));
    });
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.values[i] = run.values[i] * factor_ * gains.values[i];
    return run;
  }

 private:
  const Norming& source_;
  float factor_;
};

}  // namespace octavo::gpu

// Turns a lane's sums of gate_up into hidden values, a *step* of `kTokenStep` rows at a time.
//
// The tensor cores are idle meanwhile, and instructions set the time. So the usual gate has short
// code of its own for each step. All the others share one loop.
#pragma once

#include <cmath>

#include "cuda/moe/expert.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/moe/factors.cuh"

namespace octavo::gpu::tiled {

/// A lane's share of a step of an MMA tile, in the order of its sums.
inline constexpr int kShare = kTokenStep / 2;
using Share = Pack<float, kShare>;

/// Which of the rows after the lane's first a sum belongs to, and which of its two channels.
__device__ __forceinline__ constexpr int row_of_sum(int i) { return i / 4 * 8 + i % 2; }
__device__ __forceinline__ constexpr int channel_of_sum(int i) { return i / 2 % 2; }

template <class T>
class TileGate {
 public:
  __device__ TileGate(const Params& params, const Factors& factors, const Thread& thread,
                      const Sums<T>& sums)
      : params_(params), factors_(factors), sums_(sums), is_odd_(thread.row() % 2 != 0) {}

  __device__ bool is_usual() const {
    const GateFunction& gate = params_.gate;
    return gate.function == Gate::Function::silu && gate.has_up() && gate.gate_cap == 0 &&
           gate.up_cap == 0 && !params_.choices.weighs_inputs;
  }

  /// `step` must be a constant.
  __device__ __forceinline__ Share usual(int step) const {
    const GateFunction& gate = params_.gate;
    const float limit = gate.limit > 0 ? gate.limit : INFINITY;
    auto [gates, ups] = paired([&](int half, int i) {
      const int channel = half * 2 + channel_of_sum(i);
      return fmaf(sums_[half][step * kShare + i], factors_.scales[channel],
                  factors_.biases[channel]);
    });
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      const float value = ptx::min_or_nan(gates.values[i], limit);
      const float up = ptx::max_or_nan(ptx::min_or_nan(ups.values[i], limit), -limit);
      gates.values[i] = times_sigmoid_quickly(value, gate.alpha, value) * (up + gate.up_offset);
    }
    return gates;
  }

  /// With no up, each half of the tile makes a `block` of its own.
  __device__ __forceinline__ Share any(int step, int block) const {
    Share picked[2] = {};
    pick<0, T::kMostTokens / kTokenStep>(step, picked);
    auto [gates, ups] = paired([&](int half, int i) {
      const int channel = half * 2 + channel_of_sum(i);
      return fmaf(picked[half].values[i] * factors_.scales[channel],
                  factors_.of_row(step * kTokenStep + row_of_sum(i)).factor,
                  factors_.biases[channel]);
    });
    if (block > 0) gates = ups;
#pragma unroll
    for (int i = 0; i < kShare; ++i)
      gates.values[i] = apply(params_.gate, gates.values[i], ups.values[i]);
    return gates;
  }

 private:
  struct Pairs {
    Share gates;
    Share ups;
  };

  __device__ __forceinline__ Pairs paired(auto result_of) const {
    Pairs pairs;
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      pairs.gates.values[i] = result_of(0, i);
      pairs.ups.values[i] = result_of(1, i);
    }
    if (params_.gate.layout != Gate::Layout::interleaved) return pairs;
    // Even rows' lanes hold only gates and odd rows' only ups, so each pair trades a half.
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      float& gate = pairs.gates.values[i];
      float& up = pairs.ups.values[i];
      const float traded = __shfl_xor_sync(kAllLanes, is_odd_ ? gate : up, 4);
      gate = is_odd_ ? traded : gate;
      up = is_odd_ ? up : traded;
    }
    return pairs;
  }

  /// Registers cannot be indexed, so a search finds the code that reads these.
  template <int kFirst, int kEnd>
  __device__ __forceinline__ void pick(int step, Share* picked) const {
    if constexpr (constexpr int kMiddle = (kFirst + kEnd) / 2; kMiddle > kFirst) {
      if (step < kMiddle) return pick<kFirst, kMiddle>(step, picked);
      pick<kMiddle, kEnd>(step, picked);
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kShare; ++i) {
        float& value = picked[i / kShare].values[i % kShare];
        value = sums_[i / kShare][kFirst * kShare + i % kShare];
        ptx::pin(value);
      }
    }
  }

  const Params& params_;
  const Factors& factors_;
  const Sums<T>& sums_;
  bool is_odd_;
};

}  // namespace octavo::gpu::tiled

// The streamed MoE kernel, which is launched once for each product. No block ever waits for
// another, so it runs on any share of a GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/moe/expert.cuh"
#include "cuda/moe/streamed/prefetch.cuh"
#include "cuda/moe/streamed/round.cuh"
#include "cuda/moe/streamed/strips.cuh"
#include "cuda/warp.cuh"

namespace octavo::gpu::streamed {

/// The barrier after which all of a round's sums are there. A warp comes to it only when it is
/// about to read them, and so works out their places while others still multiply.
class Meeting {
 public:
  __device__ void attend() {
    if (!has_met_) __barrier_sync(1);
    has_met_ = true;
  }

 private:
  bool has_met_ = false;
};

template <Format kFormat, DType kType>
class Kernel {
 public:
  __device__ Kernel(const Params& params, std::byte* shared)
      : params_(params),
        product_(params.own),
        groups_(*reinterpret_cast<Groups*>(shared)),
        stage_(ptx::shared_address(shared + kGroupsBytes) + warp_ * product_.stage_bytes),
        sums_(reinterpret_cast<float*>(shared + kGroupsBytes + warps() * product_.stage_bytes)) {}

  __device__ __forceinline__ void run() const {
    ptx::warm_parameters(params_);
    // Down is admitted only once gate_up has waited for the routing and the weights. So it waits
    // only when it is about to load its tokens.
    if (!product_.is_down) {
      ptx::wait_for_prior_grid();
      ptx::admit_next_grid();
      if (is_prefetcher(warps() / 2)) {
        prefetch(params_.gate_up, [&](int choice) {
          return params_.choices.expert_of(params_.top_k.quotient(choice),
                                           params_.top_k.remainder(choice));
        });
      }
    }
    groups_.sort(params_);
    for (Round round(params_, product_, groups_);; round.advance()) {
      with_strips<kFormat, kType>(product_, params_.quantizes,
                                  [&](auto strip_at) { multiply(round, strip_at); });
      ptx::wait_for_prior_grid();  // A warp with no steps has yet to, and `out` may be the input.
      ptx::admit_next_grid();
      Meeting meeting;
      // Or ptxas works out the lane's places before the first round, and then has to spill them.
      const unsigned lane = kept(lane_index());
      if (product_.is_down) {
        combine(round, meeting, lane);
      } else {
        gate(round, meeting, lane);
      }
      meeting.attend();
      if (round.is_last()) break;
      __syncthreads();  // The next round overwrites the sums.
    }
    // Any sooner, this would hold up the loads of slower blocks.
    if (!product_.is_down && is_prefetcher(warps() - 1)) {
      prefetch(params_.down,
               [&](int group) { return group < groups_.count() ? groups_[group].expert : -1; });
    }
  }

 private:
  __device__ static int warps() { return static_cast<int>(blockDim.x) / kWarpSize; }

  __device__ bool is_prefetcher(int warp) const { return warp_ == warp && lane_index() == 0; }

  /// Calls `visit(item, group, first, end)` with the steps that this warp has of each of its items.
  __device__ __forceinline__ void for_each_item(const Round& round, auto visit) const {
    const Divisor& steps = product_.steps;
    const Deal deal = round.deal();
    const int start = deal.first_step(warp_);
    int left = deal.first_step(warp_ + 1) - start;
    if (left == 0) return;
    Item item = round.item(steps.quotient(start));
#pragma unroll 1
    for (int first = steps.remainder(start); left > 0; first = 0) {
      const int count = min(left, steps.value() - first);
      const Group group = groups_[item.group];
      visit(item, group, first, first + count);
      item = round.after(item, group.rows);
      left -= count;
    }
  }

  __device__ __forceinline__ void multiply(const Round& round, auto strip_at) const {
    const auto take = [&](const Item& item, const Group& group, int step, int end) {
      const Stage stage{stage_, stage_ + params_.group_rows.value() * kTokenBytes, group.rows};
      const unsigned channel = round.first_channel(item);
      const auto strip = strip_at(group.expert, channel);
      if (product_.bias.data != nullptr) {
        ptx::prefetch_to_l2(address_of(product_.bias, group.expert, channel));
      }
      float sums[4] = {};
#pragma unroll 1
      do {
        // Loads land in order, so tokens that go first are quantised while the codes are on their
        // way. Otherwise the codes go first, as down's need not wait for gate_up.
        constexpr bool kTokensFirst = decltype(strip)::kQuantizesTokens;
        if constexpr (kTokensFirst) load_tokens(stage, group.first_row, step);
        const auto codes = strip.load(step, stage);
        if constexpr (!kTokensFirst) load_tokens(stage, group.first_row, step);
        ptx::commit_loads();
        ptx::wait_for_loads_but<0>(0);
        __syncwarp();
        strip.multiply(codes, stage, sums);
        __syncwarp();  // The next step overwrites the stage.
      } while (++step < end);
      const unsigned row = lane_index() % 4 * 2;
      float* own = sums_ + round.place(item, warp_, static_cast<int>(row)) + lane_index() / 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float sum = strip.finish(sums[i], i / 2);
        if (row + i % 2 < stage.rows) own[i % 2 * kStripRows + i / 2 * 8] = sum;
      }
    };
    for_each_item(round, take);
  }

  __device__ __forceinline__ void load_tokens(const Stage& stage, int first_row,
                                              unsigned step) const {
    const unsigned col = step * kDepth + lane_index() * kWideRun;
    const bool exists = col < product_.cols;
    const std::byte* column = product_.tokens.data + (exists ? 2 * col : 0);
    ptx::wait_for_prior_grid();
    unsigned i = 0;
#pragma unroll 1
    do {
      const unsigned row =
          product_.is_down ? first_row + i : groups_.token_of(static_cast<int>(first_row + i));
      ptx::load_chunk(stage.chunk(i, lane_index()),
                      column + std::uint64_t{row} * product_.tokens.row_stride,
                      exists ? ptx::kChunkBytes : 0);
    } while (++i < stage.rows);
  }

  /// `kCount` neighbouring results in one row of a strip, from the sums of all the warps that
  /// shared its item. They are multiplied by `factor`, and then get their biases. A row of no local
  /// expert gives zeros. The whole warp calls this.
  template <int kCount>
  __device__ __forceinline__ Pack<float, kCount> results(const Round& round, Meeting& meeting,
                                                         int strip, int half, int row, int col,
                                                         float factor) const {
    Pack<float, kCount> results{};
    const float* sums = sums_ + col;
    int sharers = 0;
    if (row < groups_.local_rows()) {
      const Item item = round.item(strip, groups_.group_of(row), half);
      const Group group = groups_[item.group];
      const Deal deal = round.deal();
      const int first = deal.first_warp(round.number_of(item));
      sharers = deal.last_warp(round.number_of(item)) - first + 1;
      sums += round.place(item, first, row - group.first_row);
      if (product_.bias.data != nullptr) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          results.values[i] =
              load_float(product_.bias, group.expert, round.first_channel(item) + col + i);
        }
      }
    }
    __syncwarp();
    meeting.attend();
#pragma unroll 1
    for (; sharers > 0; --sharers, sums += params_.group_rows.value() * kStripRows) {
      const auto part = load_run<float, kCount>(sums);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        results.values[i] = fmaf(part.values[i], factor, results.values[i]);
      }
    }
    return results;
  }

  /// A warp takes one row of a unit. Its lanes have the unit's strips side by side, which are like
  /// a whole `gate_up` that is one strip wide.
  __device__ __forceinline__ void gate(const Round& round, Meeting& meeting, unsigned lane) const {
    if (round.units() == 0) return;
    const GateFunction& function = params_.gate;
    const int col = static_cast<int>(lane % kStripRows);
    const int half = lane / kStripRows & product_.log_halves;
    const unsigned end = round.first_row(round.units());
    for (unsigned task = round.first_row(0) + warp_; task < end; task += warps()) {
      const int strip = task / groups_.local_rows();
      const int row = task % groups_.local_rows();
      const float factor = params_.choices.input_factor(groups_.weight_of(row));
      const float own = results<1>(round, meeting, strip, half, row, col, factor).values[0];
      const float hidden = apply(function, WarpLanes::from(function.gate_row(col), own),
                                 WarpLanes::from(function.up_row(col, kStripRows), own));
      if (lane < kStripRows)
        store_results<1>(product_.out, row, strip * kStripRows + col, {hidden});
    }
  }

  /// A warp takes a unit of one token. A quad of lanes adds up every eighth choice.
  __device__ __forceinline__ void combine(const Round& round, Meeting& meeting,
                                          unsigned lane) const {
    constexpr int kRun = 4;
    const int top_k = params_.top_k.value();
    const int col = static_cast<int>(lane % 4 * kRun);
    for (int task = warp_; task < round.units() * params_.tokens.value(); task += warps()) {
      const int strip = round.first_unit() + params_.tokens.quotient(task);
      const int token = params_.tokens.remainder(task);
      Pack<float, kRun> sums{};
      for (int first = 0; first < top_k; first += kWarpSize / 4) {
        const int rank = first + static_cast<int>(lane / 4);
        const int row = rank < top_k ? groups_.row_of(token * top_k + rank) : kMostRows;
        const bool is_local = row < groups_.local_rows();
        const float factor = is_local ? params_.choices.output_factor(groups_.weight_of(row)) : 0;
        const auto part = results<kRun>(round, meeting, strip, 0, row, col, 1);
#pragma unroll
        for (int i = 0; i < kRun; ++i)
          sums.values[i] = fmaf(part.values[i], factor, sums.values[i]);
      }
#pragma unroll
      for (int i = 0; i < 3 * kRun; ++i) {
        sums.values[i % kRun] += __shfl_xor_sync(kAllLanes, sums.values[i % kRun], 4 << i / kRun);
      }
      if (lane < 4) store_results(product_.out, token, strip * kStripRows + col, sums);
    }
  }

  const Params& params_;
  const Product& product_;
  int warp_ = uniform_warp();
  Groups& groups_;
  std::uint32_t stage_;
  float* sums_;
};

constexpr int most_threads(Format weights) {
  return most_warps(format::description_of(weights)) * kWarpSize;
}

template <Format kFormat, DType kType>
__global__ void __launch_bounds__(most_threads(kFormat), 1)
    streamed_moe(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) std::byte shared[];
#if __CUDA_ARCH__ < 900
  // The planner gives FP8 to sm90 alone. Widening it in software would spill registers.
  if constexpr (kFormat == Format::fp8) __trap();
#endif
  Kernel<kFormat, kType>(params, shared).run();
}

}  // namespace octavo::gpu::streamed

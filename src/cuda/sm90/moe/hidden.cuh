// Stores a tile of gate_up as hidden values. Once a lane has gated its own sums, they pass through
// shared memory, which puts together all 128 that share a scale.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/quant/paired_run.cuh"
#include "cuda/sm90/moe/gate.cuh"

namespace octavo::gpu::tiled {

template <class T>
class HiddenStore {
 public:
  __device__ HiddenStore(const Params& params, const Assignment& job, const Thread& thread)
      : params_(params), job_(job), thread_(thread) {}

  __device__ __forceinline__ void store(const TileGate<T>& gate) const {
    const int rows = job_.rows.rows;
    const int blocks = params_.gate.has_up() ? 1 : 2;
#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
#pragma unroll 1
      for (int first = 0; first < rows; first += kStagedRows) {
        const int end = min(first + kStagedRows, rows);
        if (gate.is_usual()) {
#pragma unroll
          for (int row = 0; row < T::kMostTokens; row += kTokenStep) {
            if (row >= first && row < end) stage(gate.usual(row / kTokenStep), row % kStagedRows);
          }
        } else {
#pragma unroll 1
          for (int row = first; row < end; row += kTokenStep) {
            stage(gate.any(row / kTokenStep, block), row - first);
          }
        }
        meet();
        send(first, job_.part * blocks + block);
        meet();  // The next rows overwrite these.
      }
    }
  }

 private:
  /// Values that are to be quantised may lie outside fp16's range.
  using Value = std::conditional_t<T::kTokenType == DType::fp16, __half, __nv_bfloat16>;

  __device__ static void meet() { ptx::wait_for_group<kConsumerThreads, 1>(0); }

  __device__ bool is_interleaved() const {
    return params_.gate.layout == Gate::Layout::interleaved;
  }
  __device__ bool is_odd() const { return thread_.row() % 2 != 0; }

  __device__ Value* staged(int row) const {
    return reinterpret_cast<Value*>(Shared::of(params_, thread_).staged[row]);
  }

  __device__ __forceinline__ void stage(const Share& hidden, int row) const {
    const int channel = thread_.warp * kWarpRows + thread_.row();
    const int col = is_interleaved() ? (channel + (is_odd() ? kHalfChannels : 0)) / 2 : channel;
    const int apart = is_interleaved() ? 4 : 8;
#pragma unroll
    for (int i = 0; i < kShare; ++i) {
      staged(row + thread_.col() + row_of_sum(i))[col + channel_of_sum(i) * apart] =
          static_cast<Value>(hidden.values[i]);
    }
  }

  /// A quad of lanes takes a row.
  __device__ __forceinline__ void send(int first, int block) const {
    constexpr int kRuns = kHalfChannels / 4 / kNormRun;
    const Quantized& hidden = params_.workspace.hidden;
    const int own = thread_.warp * 8 + thread_.row();
    const int row = job_.rows.first_row + first + own;
    const int left = first + own < job_.rows.rows
                         ? static_cast<int>(hidden.codes.cols) - block * kHalfChannels
                         : 0;
    const auto col = [&](int i) { return (4 * i + thread_.lane % 4) * kNormRun; };
    // Small changes here make ptxas move the ring out of uniform registers, which slows every
    // mainloop. Their machine code should have no R2UR.
    PairedRun<Value> runs[kRuns] = {};
    float amax = 0;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (T::kPromotes || col(i) < left) {
        runs[i] = *reinterpret_cast<PairedRun<Value>*>(staged(own) + col(i));
      }
      if (T::kPromotes && col(i) < left) amax = max_magnitude(amax, runs[i]);
    }
    const float scale = T::kPromotes ? block_scale(max_across_lanes(amax, 4), {}) : 1;
    const Encoder encoder(scale);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (col(i) >= left) return;
      const int place = block * kHalfChannels + col(i);
      if constexpr (T::kPromotes) {
        store_codes(run_at<Fp8::Code, kNormRun>(hidden.codes, row, place),
                    encoder.encode(widened(runs[i])));
        if (col(i) == 0) *element<float>(hidden.scales, row, block) = scale;
      } else {
        *reinterpret_cast<PairedRun<Value>*>(run_at<Value, kNormRun>(hidden.codes, row, place)) =
            runs[i];
      }
    }
  }

  const Params& params_;
  const Assignment& job_;
  const Thread& thread_;
};

}  // namespace octavo::gpu::tiled

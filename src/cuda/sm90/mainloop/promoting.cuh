// The FP8 mainloop. Tensor cores keep only about 14 bits of a running sum, so each short step
// along K starts from zero, and is then *promoted*: scaled and added to the fp32 sums in one FMA.
//
// The loop has no slack for a branch: releasing a stage early when its successor is late costs more
// than it gains. Holding the tokens in registers saves reads of shared memory, but is slower too.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/pipeline/pipeline.cuh"

namespace octavo::gpu::sm90 {

/// The scales that one thread needs for one step of one MMA tile.
template <class T>
class StepScales {
 public:
  template <class Stage>
  __device__ StepScales(const Pipeline<Stage>& stage, int step, const Thread& thread,
                        int mma_tile) {
    constexpr int kTokenStride = Pipeline<Stage>::kTokenStride;
    constexpr int kRowStride = T::kSwapped ? 1 : kTokenStride;
    constexpr int kColStride = T::kSwapped ? kTokenStride : 1;
    const int row = thread.warp_row<T>() + thread.row();
    const int col = kColsPerScale == 1 ? thread.col() : 0;
    const float* channels = stage.channel_scales(step);
    const float* rows = T::kSwapped ? channels + row / kRowsPerScale : stage.token_scale(row, step);
    const float* cols = T::kSwapped ? stage.token_scale(col, step) : channels + col;
    rows += mma_tile * kMmaRows / kRowsPerScale * kRowStride;
    row_[0] = rows[0];
    row_[1] = kRowsPerScale == 1 ? rows[8 * kRowStride] : row_[0];
#pragma unroll
    for (int i = 0; i < kColScales; i += kLoadWidth) {
      const float* first = cols + (kColsPerScale == 1 ? i / 2 * kFragmentCols : i) * kColStride;
      if constexpr (kColStride == 1) {
        col_[i / kLoadWidth] = *reinterpret_cast<const Pack<float, kLoadWidth>*>(first);
      } else {
        col_[i / kLoadWidth] = {first[0], first[kColStride]};
      }
    }
  }

  /// The factor for sum `i`. Once unrolled, sums that share a product share its multiplication.
  __device__ float of(int i) const {
    const int fragment = i / 4;
    const int col =
        kColsPerScale == 1 ? fragment * 2 + i % 2 : fragment * kFragmentCols / kColsPerScale;
    return row_[i / 2 % 2] * col_[col / kLoadWidth].values[col % kLoadWidth];
  }

 private:
  static constexpr int kRowsPerScale = T::kSwapped ? T::kChannelsPerScale : 1;
  static constexpr int kColsPerScale = T::kSwapped ? 1 : T::kChannelsPerScale;
  static constexpr int kColScales =
      kColsPerScale == 1 ? 2 * T::kFragments : T::kCols / kColsPerScale;
  static constexpr int kWidestLoad = kColScales == 1 ? 1 : 4;
  static constexpr int kLoadWidth = kColsPerScale == 1 ? 2 : kWidestLoad;

  float row_[2];
  Pack<float, kLoadWidth> col_[ceil_div(kColScales, kLoadWidth)];
};

template <class T>
using Partial = float[T::kCols / 2];

template <class T, class Stage>
__device__ __forceinline__ void start_step(const Pipeline<Stage>& stage, const Thread& thread,
                                           int mma_tile, int step, Partial<T>& partial) {
  const ptx::WgmmaOperand tokens(stage.tokens());
  const auto weights = tokens + Stage::kTokenBytes;
  const auto rows = (T::kSwapped ? weights : tokens) + thread.mma_row<T>(mma_tile) * kBankBytes;
  const auto cols = T::kSwapped ? tokens : weights;
  ptx::wgmma_begin();
#pragma unroll
  for (int k = 0; k < T::kKPerScale; k += kMmaBytes) {
    const int offset = step * T::kKPerScale + k;
    ptx::wgmma_fp8(partial, rows + offset, cols + offset, k > 0);
  }
  ptx::wgmma_commit();
  __syncwarp();  // Keeps ptxas from hoisting scale loads between the wgmmas, which stalls them.
}

template <class T>
__device__ __forceinline__ void add_scaled(const Partial<T>& partial, const StepScales<T>& scales,
                                           Partial<T>& sums) {
#pragma unroll
  for (int i = 0; i < T::kCols / 2; ++i) sums[i] = fmaf(partial[i], scales.of(i), sums[i]);
}

/// With one partial product, a warpgroup leaves the tensor cores to the others while it scales.
template <class T, class Stage>
__device__ __forceinline__ void multiply_in_turns(Pipeline<Stage>& pipeline, int stages,
                                                  const Thread& thread, Sums<T>& sums) {
  Partial<T> partial;
  const auto take_stage = [&] {
#pragma unroll
    for (int mma_tile = 0; mma_tile < T::kMmaTiles; ++mma_tile) {
#pragma unroll
      for (int step = 0; step < T::kStepsPerStage; ++step) {
        start_step<T>(pipeline, thread, mma_tile, step, partial);
        const StepScales<T> scales(pipeline, step, thread, mma_tile);
        ptx::wgmma_wait<0>(partial);
        if (mma_tile == T::kMmaTiles - 1 && step == T::kStepsPerStage - 1) pipeline.release();
        add_scaled(partial, scales, sums[mma_tile]);
      }
    }
    pipeline.advance();
  };
  // The scaling lasts nearly as long as another warpgroup's turn, so a wait after it would idle the
  // tensor cores. At the end of the loop's body, ptxas starts the wait among the FMAs.
  pipeline.wait_until_full();
#pragma unroll 1
  for (; stages > 1; --stages) {
    take_stage();
    pipeline.wait_until_full();
  }
  take_stage();
}

/// With two, it starts the next product before it scales the last. Registers cannot be indexed, so
/// the loop takes two stages at a time.
template <class T, class Stage>
__device__ __forceinline__ void multiply_overlapped(Pipeline<Stage>& pipeline, int stages,
                                                    const Thread& thread, Sums<T>& sums) {
  static_assert(T::kStepsPerStage == 1);
  const auto start = [&](Partial<T>& partial) {
    pipeline.wait_until_full();
    start_step<T>(pipeline, thread, 0, 0, partial);
  };
  // Retires the current stage, whose product is in `done`, after starting the next if there is one.
  const auto retire = [&](Partial<T>& done, auto&... next) {
    const Pipeline<Stage> stage = pipeline;
    const StepScales<T> scales(stage, 0, thread, 0);
    pipeline.advance();
    (start(next), ...);
    ptx::wgmma_wait<sizeof...(next)>(done);
    stage.release();
    add_scaled(done, scales, sums[0]);
  };

  Partial<T> even;
  Partial<T> odd;
  start(even);
#pragma unroll 1
  for (; stages > 2; stages -= 2) {
    retire(even, odd);
    retire(odd, even);
  }
  if (stages == 2) {
    retire(even, odd);
    retire(odd);
  } else {
    retire(even);
  }
}

/// Both schedules do the same arithmetic in the same order.
/// `T` is the tile's shape, which may have fewer tokens than the ring's stages hold.
template <class T, class Stage>
__device__ __forceinline__ void multiply_promoting(Pipeline<Stage>& pipeline, int stages,
                                                   const Thread& thread, Sums<T>& sums) {
#pragma unroll
  for (int i = 0; i < T::kMmaTiles * T::kCols / 2; ++i)
    sums[i / (T::kCols / 2)][i % (T::kCols / 2)] = 0;
  if constexpr (T::kOverlaps) {
    multiply_overlapped<T>(pipeline, stages, thread, sums);
  } else {
    multiply_in_turns<T>(pipeline, stages, thread, sums);
  }
  pipeline.end_tile();
}

}  // namespace octavo::gpu::sm90

// The FP8 mainloop. Tensor cores keep only about 14 bits of a running sum, so each short step
// along K starts from zero, and is then scaled and added to the fp32 sums in one FMA.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace octavo::gpu::sm90 {

/// The scales that one thread needs for one step of one slab.
template <class T>
class StepScales {
 public:
  template <class Stage>
  __device__ StepScales(const Pipeline<Stage>& stage, int step, const Seat& seat, int slab) {
    const float* slot = stage.scales(step);
    const float* rows = T::kSwapped ? slot + Stage::kTokens : slot;
    const float* cols = T::kSwapped ? slot : slot + Stage::kTokens;
    const int row = seat.warp_row<T>(slab) + seat.row();
    row_[0] = rows[row / kRowsPerScale];
    row_[1] = kRowsPerScale == 1 ? rows[row + 8] : row_[0];
#pragma unroll
    for (int i = 0; i < kColScales; i += kLoadWidth) {
      const int first = kColsPerScale == 1 ? i / 2 * kFragmentCols + seat.col() : i;
      col_[i / kLoadWidth] = *reinterpret_cast<const Pack<float, kLoadWidth>*>(cols + first);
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
__device__ __forceinline__ void start_step(const Pipeline<Stage>& stage, const Seat& seat, int slab,
                                           int step, Partial<T>& partial) {
  const auto rows = ptx::WgmmaOperand(T::kSwapped ? stage.weights() : stage.tokens()) +
                    seat.slab_row<T>(slab) * kBlockK;
  const ptx::WgmmaOperand cols(T::kSwapped ? stage.tokens() : stage.weights());
  ptx::wgmma_begin();
#pragma unroll
  for (int k = 0; k < T::kKPerScale; k += ptx::kWgmmaK) {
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
                                                  const Seat& seat, Sums<T>& sums) {
  Partial<T> partial;
#pragma unroll 1
  for (; stages > 0; --stages) {
    const Pipeline<Stage> stage = pipeline;
    stage.wait_until_full();
#pragma unroll
    for (int slab = 0; slab < T::kSlabs; ++slab) {
#pragma unroll
      for (int step = 0; step < T::kStepsPerStage; ++step) {
        const bool last = slab == T::kSlabs - 1 && step == T::kStepsPerStage - 1;
        start_step<T>(stage, seat, slab, step, partial);
        const StepScales<T> scales(stage, step, seat, slab);
        if (last) pipeline.advance();
        ptx::wgmma_wait<0>(partial);
        if (last) stage.release();
        add_scaled(partial, scales, sums[slab]);
      }
    }
  }
}

/// With two, it starts the next product before it scales the last. Registers cannot be indexed, so
/// the loop takes two stages at a time.
template <class T, class Stage>
__device__ __forceinline__ void multiply_overlapped(Pipeline<Stage>& pipeline, int stages,
                                                    const Seat& seat, Sums<T>& sums) {
  static_assert(T::kStepsPerStage == 1);
  const auto start = [&](Partial<T>& partial) {
    pipeline.wait_until_full();
    start_step<T>(pipeline, seat, 0, 0, partial);
  };
  // Retires the current stage, whose product is in `done`, after starting the next if there is one.
  const auto retire = [&](Partial<T>& done, auto&... next) {
    const Pipeline<Stage> stage = pipeline;
    const StepScales<T> scales(stage, 0, seat, 0);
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

/// Adds the stages' products to `sums`. Both schedules do the same arithmetic in the same order.
/// `T` is the tile's shape, which may have fewer tokens than the ring's stages hold.
template <class T, class Stage>
__device__ __forceinline__ void multiply(Pipeline<Stage>& pipeline, int stages, const Seat& seat,
                                         Sums<T>& sums) {
  if constexpr (T::kOverlaps) {
    multiply_overlapped<T>(pipeline, stages, seat, sums);
  } else {
    multiply_in_turns<T>(pipeline, stages, seat, sums);
  }
}

}  // namespace octavo::gpu::sm90

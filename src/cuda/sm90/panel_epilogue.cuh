// The persistent kernel's epilogue. Each warp passes its own rows through its own panels of shared
// memory, so no warp waits for another, and the stores drain during the next tile's mainloop.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/output.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class PanelEpilogue {
 public:
  __device__ PanelEpilogue(const PersistentParams& params, const Seat& seat)
      : params_(params), seat_(seat) {}

  __device__ void store(const plan::Tile& tile, Sums<T>& sums) const {
    if (!params_.stores_panels) return store_by_quads(tile, sums);
    if (params_.output.bias.data != nullptr) add_bias(tile, sums);
    if (params_.output.matrix.dtype == DType::bf16) {
      store_by_tma<__nv_bfloat16>(tile, sums);
    } else {
      store_by_tma<__half>(tile, sums);
    }
  }

  /// Waits until TMA has read the panels: before they are reused, and before the block exits.
  __device__ void reclaim() const {
    ptx::wait_for_store_reads();
    __syncwarp();
  }

 private:
  static constexpr int kPanelsPerSlab = T::kCols / T::kPanelCols;

  __device__ int panel_count() const { return params_.inputs.layout.panels; }

  __device__ std::byte* panel(int index) const {
    return seat_.shared_at(params_.inputs.layout.epilogue_offset +
                           (seat_.warp * panel_count() + index) * T::kPanelBytes);
  }

  /// TMA's swizzle: the index of a 128-byte line is XORed into the index of the 16-byte chunk.
  __device__ static int swizzle(int offset) {
    constexpr int kChunksPerRow = T::kPanelCols * 2 / 16;
    return T::kSwizzlesPanels ? offset ^ ((offset >> 7 & (kChunksPerRow - 1)) << 4) : offset;
  }

  /// The bias passes through a panel, which keeps its type and stride out of the unrolled code.
  __device__ void add_bias(const plan::Tile& tile, Sums<T>& sums) const {
    const ConstMatrix& bias = params_.output.bias;
    auto* staged = reinterpret_cast<float*>(panel(0));
    reclaim();
    with_float_type(bias.dtype, [&]<class Stored>(Stored) {
#pragma unroll
      for (int first = 0; first < T::kCols; first += kWarpSize) {
        const int col = first + seat_.lane;
        const int channel = min(tile.first_channel + col, static_cast<int>(bias.cols) - 1);
        staged[col] = static_cast<float>(*element<Stored>(bias, 0, channel));
      }
    });
    __syncwarp();
#pragma unroll
    for (int i = 0; i < T::kCols / 2; ++i) {
      const float value = staged[i / 4 * kFragmentCols + seat_.col() + i % 2];
#pragma unroll
      for (auto& slab : sums) slab[i] += value;
    }
  }

  template <class Result>
  __device__ void store_by_tma(const plan::Tile& tile, const Sums<T>& sums) const {
    // Lanes 0-15 address the rows of one fragment, and lanes 16-31 those of the next.
    const int lane_offset = seat_.lane % kWarpRows * T::kPanelCols * 2 + seat_.lane / 16 * 16;
    int next = 0;
#pragma unroll
    for (int index = 0; index < T::kSlabs * kPanelsPerSlab; ++index) {
      const int slab = index / kPanelsPerSlab;
      const int first_col = index % kPanelsPerSlab * T::kPanelCols;
      if (next == 0) reclaim();
      std::byte* staged = panel(next);
      next = next + 1 == panel_count() ? 0 : next + 1;
#pragma unroll
      for (int col = 0; col < T::kPanelCols; col += 2 * kFragmentCols) {
        const float* values = &sums[slab][(first_col + col) / 2];
        ptx::store_matrices(
            staged + swizzle(lane_offset + col * 2),
            {pack_pair<Result>(values[0], values[1]), pack_pair<Result>(values[2], values[3]),
             pack_pair<Result>(values[4], values[5]), pack_pair<Result>(values[6], values[7])});
      }
      ptx::publish_to_tma();
      __syncwarp();
      if (ptx::elect_one()) {
        ptx::store_box({&params_.panels, tile.first_token + seat_.warp_row<T>(slab),
                        tile.first_channel + first_col},
                       staged);
      }
    }
  }

  /// For fp32 and for layouts that TMA cannot write. A panel holds eight rows in fp32.
  __device__ void store_by_quads(const plan::Tile& tile, const Sums<T>& sums) const {
    auto* staged = reinterpret_cast<float*>(panel(0));
#pragma unroll
    for (int index = 0; index < T::kSlabs * kPanelsPerSlab * 2; ++index) {
      const int half = index % 2;
      const int slab = index / 2 / kPanelsPerSlab;
      const int first_col = index / 2 % kPanelsPerSlab * T::kPanelCols;
#pragma unroll
      for (int col = 0; col < T::kPanelCols; col += kFragmentCols) {
        const float* values = &sums[slab][(first_col + col) / 2 + 2 * half];
        *reinterpret_cast<float2*>(staged + seat_.row() * T::kPanelCols + col + seat_.col()) = {
            values[0], values[1]};
      }
      __syncwarp();
      const int first_row = seat_.warp_row<T>(slab) + 8 * half;
      const int end = min(8, tile.tokens - first_row) * T::kPanelCols;
#pragma unroll 1
      for (int i = 4 * seat_.lane; i < end; i += 4 * kWarpSize) {
        store_quad(params_.output, tile.first_token + first_row + i / T::kPanelCols,
                   tile.first_channel + first_col + i % T::kPanelCols,
                   *reinterpret_cast<const float4*>(staged + i));
      }
      __syncwarp();  // The next round overwrites the panel.
    }
  }

  const PersistentParams& params_;
  const Seat& seat_;
};

}  // namespace octavo::gpu::sm90

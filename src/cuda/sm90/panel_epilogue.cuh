// The epilogue for tiles of many tokens. Each warp passes its own rows through its own panels of
// shared memory, so no warp waits for another, and the stores drain during the next mainloop.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/output.cuh"
#include "cuda/sm90/panels.cuh"

namespace octavo::gpu::sm90 {

template <class T, bool kGrouped = false>
class PanelEpilogue {
 public:
  __device__ PanelEpilogue(const PanelOutput& output, const plan::SharedLayout& layout,
                           const Seat& seat)
      : output_(output), panels_(layout, seat), seat_(seat) {}

  __device__ void store(const plan::Tile& tile, Sums<T>& sums) const {
    if (!output_.aligned_octets) return store_by_quads(tile, sums);
    if (!kGrouped && output_.bias.data != nullptr) add_bias(tile, sums);
    if (output_.matrix.dtype == DType::bf16) {
      store_by_tma<__nv_bfloat16>(tile, sums);
    } else {
      store_by_tma<__half>(tile, sums);
    }
  }

 private:
  static constexpr int kPanelsPerSlab = T::kCols / T::kPanelCols;
  static constexpr int kChunksPerRow = T::kPanelCols * 2 / 16;

  /// TMA's swizzle: the index of a 128-byte line is XORed into the index of the 16-byte chunk.
  __device__ static int swizzle(int offset) {
    return T::kSwizzlesPanels ? offset ^ ((offset >> 7 & (kChunksPerRow - 1)) << 4) : offset;
  }

  /// The bias passes through a panel, which keeps its type and stride out of the unrolled code.
  __device__ void add_bias(const plan::Tile& tile, Sums<T>& sums) const {
    const ConstMatrix& bias = output_.bias;
    auto* staged = reinterpret_cast<float*>(panels_[0]);
    panels_.reclaim();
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
      if (next == 0) panels_.reclaim();
      std::byte* staged = panels_[next];
      next = next + 1 == panels_.count() ? 0 : next + 1;
#pragma unroll
      for (int col = 0; col < T::kPanelCols; col += 2 * kFragmentCols) {
        const float* values = &sums[slab][(first_col + col) / 2];
        ptx::store_matrices(
            staged + swizzle(lane_offset + col * 2),
            {pack_pair<Result>(values[0], values[1]), pack_pair<Result>(values[2], values[3]),
             pack_pair<Result>(values[4], values[5]), pack_pair<Result>(values[6], values[7])});
      }
      ptx::fence_async_proxy();
      __syncwarp();
      send_panel(tile, seat_.warp_row<T>(slab), tile.first_channel + first_col, staged);
    }
  }

  __device__ void send_panel(const plan::Tile& tile, int first_row, int channel,
                             const std::byte* staged) const {
    const int token = tile.first_token + first_row;
    const int rows = tile.tokens - first_row;
    if (!kGrouped || rows >= kWarpRows) {
      if (ptx::elect_one()) ptx::store_box({&output_.panels, token, channel}, staged);
    } else {
      copy_rows(token, rows, channel, staged);
    }
  }

  /// TMA stops at the matrix's edge, but not at a group's.
  __device__ void copy_rows(int token, int rows, int channel, const std::byte* staged) const {
#pragma unroll 1
    for (int chunk = seat_.lane; chunk < rows * kChunksPerRow; chunk += kWarpSize) {
      const int col = channel + chunk % kChunksPerRow * 8;
      if (col >= output_.matrix.cols) continue;
      *reinterpret_cast<uint4*>(
          element<std::uint16_t>(output_.matrix, token + chunk / kChunksPerRow, 0) + col) =
          *reinterpret_cast<const uint4*>(staged + swizzle(16 * chunk));
    }
  }

  /// For fp32 and for layouts that TMA cannot write. A panel holds eight rows in fp32.
  __device__ void store_by_quads(const plan::Tile& tile, const Sums<T>& sums) const {
    auto* staged = reinterpret_cast<float*>(panels_[0]);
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
        store_quad(output_, tile.first_token + first_row + i / T::kPanelCols,
                   tile.first_channel + first_col + i % T::kPanelCols,
                   *reinterpret_cast<const float4*>(staged + i));
      }
      __syncwarp();  // The next round overwrites the panel.
    }
  }

  const PanelOutput& output_;
  Panels<T> panels_;
  const Seat& seat_;
};

}  // namespace octavo::gpu::sm90

// The epilogue for tiles of many tokens. Each warp passes its own rows through its own panels of
// shared memory, and sends them on or leaves them for the courier.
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

  /// For the courier, the results stay in the panels.
  __device__ void store(const plan::Tile& tile, const Sums<T>& sums, bool for_courier = false,
                        Turns turns = {}) const {
    if (!output_.aligned_octets) return store_by_quads(tile, sums, turns);
    panels_.reclaim();
    with_form(tile, [&](auto form) {
      int next = 0;
#pragma unroll
      for (int index = 0; index < T::kPanelsPerTile; ++index) {
        if (!turns.has(index)) continue;
        std::byte* staged = panels_[next];
        next = next + 1 == panels_.count() ? 0 : next + 1;
        fill(staged, index, sums, form);
        if (for_courier) continue;
        ptx::fence_async_proxy();
        __syncwarp();
        send_panel(tile, index, staged);
        if (next == 0 && index + 1 < T::kPanelsPerTile) panels_.reclaim();
      }
    });
  }

 private:
  static constexpr int kChunksPerRow = T::kPanelCols * 2 / 16;

  /// TMA's swizzle: the index of a 128-byte line is XORed into the index of the 16-byte chunk.
  __device__ static int swizzle(int offset) {
    return T::kSwizzlesPanels ? offset ^ ((offset >> 7 & (kChunksPerRow - 1)) << 4) : offset;
  }

  /// Calls `use` with a function from two neighbouring sums, and their column, to packed results.
  __device__ void with_form(const plan::Tile& tile, auto use) const {
    const auto with_type = [&]<class Result>(Result) {
      if (kGrouped || output_.bias.data == nullptr) {
        return use([](int, float first, float second) { return pack_pair<Result>(first, second); });
      }
      const Biases biases(output_.bias, tile, seat_);
      use([&](int col, float first, float second) {
        return pack_pair<Result>(first + biases.at(col), second + biases.at(col + 1));
      });
    };
    if (output_.matrix.dtype == DType::bf16) {
      with_type(__nv_bfloat16{});
    } else {
      with_type(__half{});
    }
  }

  /// The tile's biases, spread over the warp.
  class Biases {
   public:
    __device__ Biases(const ConstMatrix& bias, const plan::Tile& tile, const Seat& seat)
        : own_col_(seat.col()) {
      with_float_type(bias.dtype, [&]<class Stored>(Stored) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          const int channel = tile.first_channel + i * kWarpSize + seat.lane;
          values_[i] = static_cast<float>(
              *element<Stored>(bias, 0, min(channel, static_cast<int>(bias.cols) - 1)));
        }
      });
    }

    /// For the column this far beyond the lane's first.
    __device__ float at(int col) const {
      return __shfl_sync(kAllLanes, values_[col / kWarpSize], col % kWarpSize + own_col_);
    }

   private:
    static constexpr int kCount = ceil_div(T::kCols, kWarpSize);

    float values_[kCount];
    int own_col_;
  };

  __device__ void fill(std::byte* staged, int index, const Sums<T>& sums, auto form) const {
    // Lanes 0-15 address the rows of one fragment, and lanes 16-31 those of the next.
    const int lane_offset = seat_.lane % kWarpRows * T::kPanelCols * 2 + seat_.lane / 16 * 16;
#pragma unroll
    for (int offset = 0; offset < T::kPanelCols; offset += 2 * kFragmentCols) {
      const int col = index % T::kPanelsPerSlab * T::kPanelCols + offset;
      const float* values = &sums[index / T::kPanelsPerSlab][col / 2];
      const auto pair = [&](int i) {
        return form(col + i / 2 * kFragmentCols, values[2 * i], values[2 * i + 1]);
      };
      ptx::store_matrices(staged + swizzle(lane_offset + offset * 2),
                          {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  __device__ void send_panel(const plan::Tile& tile, int index, const std::byte* staged) const {
    const int first_row = seat_.warp_row<T>(index / T::kPanelsPerSlab);
    const int token = tile.first_token + first_row;
    const int channel = tile.first_channel + index % T::kPanelsPerSlab * T::kPanelCols;
    const int rows = tile.tokens - first_row;
    if (kGrouped && rows < kWarpRows) return copy_rows(token, rows, channel, staged);
    if (ptx::elect_one()) {
      ptx::store_box({&output_.panels, token, channel}, staged,
                     ptx::cache_policy(output_.outgrows_l2));
      ptx::commit_stores();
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
  __device__ void store_by_quads(const plan::Tile& tile, const Sums<T>& sums, Turns turns) const {
    auto* staged = reinterpret_cast<float*>(panels_[0]);
#pragma unroll
    for (int index = 0; index < T::kPanelsPerTile * 2; ++index) {
      if (!turns.has(index / 2)) continue;
      const int half = index % 2;
      const int slab = index / 2 / T::kPanelsPerSlab;
      const int first_col = index / 2 % T::kPanelsPerSlab * T::kPanelCols;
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

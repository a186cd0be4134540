// What turns a warp's integer sums into results: scales, zeros, row sums and the bias.
//
// They may have any type and stride. A warp fetches them before its mainloop, and converts them
// into its output panel, which is idle until they have been applied.
#pragma once

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/panels.cuh"
#include "cuda/sm90/w4a8/mainloop.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class Factors {
  static constexpr int kLaneTokens = ceil_div(T::kTokens, kWarpSize);

 public:
  /// A lane's share, as it is stored.
  struct Raw {
    std::uint32_t scale;
    std::uint32_t zero;
    std::uint32_t bias;
    std::uint32_t token_scales[kLaneTokens];
    std::uint32_t row_sums[kLaneTokens];
  };

  __device__ Factors(const W4A8Problem& problem, const plan::SharedLayout& layout, const Seat& seat)
      : problem_(problem),
        seat_(seat),
        staged_(*reinterpret_cast<Staged*>(Panels<T>(layout, seat)[0])) {}

  /// Draws the channels' factors into L2, ahead of the weights that would otherwise delay them.
  __device__ void prefetch(const plan::Tile& tile) const {
    const auto from = [&](const ConstMatrix& row) {
      if (row.data != nullptr) ptx::prefetch_to_l2(address_of(row, 0, channel_of(tile)));
    };
    from(problem_.b.scales);
    from(problem_.b.zeros);
    from(problem_.bias);
  }

  /// Starts the loads. Nothing waits for them before `convert`.
  __device__ Raw fetch(const plan::Tile& tile) const {
    Raw raw = fetch_channels(tile);
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int token = min(tile.first_token + i * kWarpSize + seat_.lane, problem_.m() - 1);
      raw.token_scales[i] = load_raw(problem_.a.scales, token, 0);
      raw.row_sums[i] = load_raw(problem_.a.sums, token, 0);
    }
    return raw;
  }

  /// For a lone token, whose scale and sum the problem has as fp32.
  __device__ Raw fetch(const plan::Tile& tile, float token_scale, float row_sum) const {
    Raw raw = fetch_channels(tile);
    raw.token_scales[0] = to_bits(token_scale);
    raw.row_sums[0] = to_bits(row_sum);
    return raw;
  }

  __device__ void convert(const Raw& raw) const {
    const int lane = seat_.lane;
    if (lane < kWarpRows) {
      staged_.channel_scales[lane] = value_of(problem_.b.scales, raw.scale);
      staged_.zeros[lane] = value_of(problem_.b.zeros, raw.zero);
      staged_.biases[lane] =
          problem_.bias.data != nullptr ? value_of(problem_.bias, raw.bias) : w4a8::kNoBias;
    }
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      const int token = i * kWarpSize + lane;
      if (token >= T::kTokens) break;
      staged_.token_scales[token] = value_of(problem_.a.scales, raw.token_scales[i]);
      staged_.row_sums[token] = value_of(problem_.a.sums, raw.row_sums[i]);
    }
    __syncwarp();
  }

  __device__ void apply(const IntSums<T>& sums, Sums<T>& results, Turns turns = {}) const {
    if (problem_.b.zeros.data != nullptr) {
      apply<true>(sums, results[0], turns);
    } else {
      apply<false>(sums, results[0], turns);
    }
    __syncwarp();  // The results overwrite the panel.
  }

 private:
  struct alignas(8) Staged {
    float token_scales[T::kTokens];
    float row_sums[T::kTokens];
    float channel_scales[kWarpRows];
    float zeros[kWarpRows];
    float biases[kWarpRows];
  };
  static_assert(sizeof(Staged) <= T::kPanelBytes);

  __device__ int channel_of(const plan::Tile& tile) const {
    return min(tile.first_channel + seat_.warp_row<T>(0) + seat_.lane % kWarpRows,
               problem_.n() - 1);
  }

  __device__ Raw fetch_channels(const plan::Tile& tile) const {
    const int channel = channel_of(tile);
    Raw raw;
    raw.scale = load_raw(problem_.b.scales, 0, channel);
    raw.zero = load_raw(problem_.b.zeros, 0, channel);
    raw.bias = load_raw(problem_.bias, 0, channel);
    return raw;
  }

  __device__ static std::uint32_t load_raw(const ConstMatrix& matrix, int row, int col) {
    if (matrix.data == nullptr) return 0;
    if (matrix.dtype == DType::fp32) return *element<std::uint32_t>(matrix, row, col);
    return *element<std::uint16_t>(matrix, row, col);
  }

  __device__ static float value_of(const ConstMatrix& matrix, std::uint32_t raw) {
    if (matrix.dtype == DType::fp16) return __half2float(__ushort_as_half(raw));
    return from_bits(matrix.dtype == DType::bf16 ? raw << 16 : raw);
  }

  template <bool kPerChannel>
  __device__ void apply(const IntSums<T>& sums, float* results, Turns turns) const {
    constexpr int kTurnSums = T::kTokens / T::kTurns / 2;
#pragma unroll
    for (int turn = 0; turn < T::kTurns; ++turn) {
      if (!turns.has(turn)) continue;
#pragma unroll
      for (int i = turn * kTurnSums; i < (turn + 1) * kTurnSums; ++i) {
        const int token = i / 4 * kFragmentCols + seat_.col() + i % 2;
        const int channel = seat_.row() + i / 2 % 2 * 8;
        float bias = staged_.biases[channel];
        if (kPerChannel) bias = w4a8::offset(staged_.zeros[channel], staged_.row_sums[token], bias);
        results[i] = w4a8::result(sums[i], staged_.channel_scales[channel],
                                  staged_.token_scales[token], bias);
      }
    }
  }

  const W4A8Problem& problem_;
  const Seat& seat_;
  Staged& staged_;
};

}  // namespace octavo::gpu::sm90

// What turns a warp's integer sums into results: scales, zeros, row sums and the bias.
//
// They may have any type and stride. A warp converts them before its mainloop, while the first
// stages arrive, and keeps them in its output panel, which is idle until they have been applied.
#pragma once

#include "cuda/sm90/panels.cuh"
#include "cuda/sm90/w4a8/mainloop.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class Factors {
 public:
  __device__ Factors(const W4A8Problem& problem, const plan::SharedLayout& layout, const Seat& seat)
      : problem_(problem),
        seat_(seat),
        staged_(*reinterpret_cast<Staged*>(Panels<T>(layout, seat)[0])) {}

  /// All the loads come first, so that they wait together.
  __device__ void fetch(const plan::Tile& tile) const {
    const int lane = seat_.lane;
    const int channel =
        min(tile.first_channel + seat_.warp_row<T>(0) + lane % kWarpRows, problem_.n() - 1);
    const std::uint32_t scale = load_raw(problem_.b.scales, 0, channel);
    const std::uint32_t zero = load_raw(problem_.b.zeros, 0, channel);
    const std::uint32_t bias = load_raw(problem_.bias, 0, channel);
    constexpr int kTurns = ceil_div(T::kTokens, kWarpSize);
    std::uint32_t token_scales[kTurns];
    std::uint32_t row_sums[kTurns];
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      const int token = min(tile.first_token + i * kWarpSize + lane, problem_.m() - 1);
      token_scales[i] = load_raw(problem_.a.scales, token, 0);
      row_sums[i] = load_raw(problem_.a.sums, token, 0);
    }

    if (lane < kWarpRows) {
      staged_.channel_scales[lane] = value_of(problem_.b.scales, scale);
      staged_.zeros[lane] = value_of(problem_.b.zeros, zero);
      staged_.biases[lane] =
          problem_.bias.data != nullptr ? value_of(problem_.bias, bias) : w4a8::kNoBias;
    }
#pragma unroll
    for (int i = 0; i < kTurns; ++i) {
      if (i * kWarpSize + lane >= T::kTokens) break;
      staged_.token_scales[i * kWarpSize + lane] = value_of(problem_.a.scales, token_scales[i]);
      staged_.row_sums[i * kWarpSize + lane] = value_of(problem_.a.sums, row_sums[i]);
    }
    __syncwarp();
  }

  __device__ void apply(const IntSums<T>& sums, Sums<T>& results) const {
    if (problem_.b.zeros.data != nullptr) {
      apply<true>(sums, results[0]);
    } else {
      apply<false>(sums, results[0]);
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
  __device__ void apply(const IntSums<T>& sums, float* results) const {
#pragma unroll
    for (int i = 0; i < T::kTokens / 2; ++i) {
      const int token = i / 4 * kFragmentCols + seat_.col() + i % 2;
      const int channel = seat_.row() + i / 2 % 2 * 8;
      float bias = staged_.biases[channel];
      if (kPerChannel) bias = w4a8::offset(staged_.zeros[channel], staged_.row_sums[token], bias);
      results[i] =
          w4a8::result(sums[i], staged_.channel_scales[channel], staged_.token_scales[token], bias);
    }
  }

  const W4A8Problem& problem_;
  const Seat& seat_;
  Staged& staged_;
};

}  // namespace octavo::gpu::sm90

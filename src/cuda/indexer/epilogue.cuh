// From a warp's products, of 16 keys by some rows' heads, to their scores in memory.
//
// In each eight columns of an MMA, a lane has two heads of keys `lane / 4` and `lane / 4 + 8`. It
// adds up its own heads, and then four lanes trade halves of their sums, until each has one key.
// Every kernel adds in this order, so a score does not depend on the rows that are scored with it.
#pragma once

#include <cstdint>

#include "cuda/indexer/share.cuh"
#include "cuda/ptx/store.cuh"

namespace octavo::gpu::scoring {

inline constexpr int kWarpKeys = 16;

/// Where a row's scores go.
struct alignas(16) Destination {
  void* first;  ///< For the first key of the range.
  Range range;

  __device__ static Destination of(const ScoreStep& step, const Row& row) {
    return {address_of(step.out, row.index, step.first_column(row.range)), row.range};
  }
};

template <int kHeads, int kRows>
class Epilogue {
 public:
  /// Over this lane's heads, for each row and each of its two keys.
  using Sums = float[kRows][2];

  /// Which of the warp's keys this lane stores.
  __device__ static int own_key() { return WarpLanes::index() / 4 + WarpLanes::index() % 2 * 8; }

  /// `weight(column)` counts through the rows' heads.
  __device__ Epilogue(const Params& params, const Destination* rows, const auto& weight)
      : params_(params) {
    const int lane = WarpLanes::index();
#pragma unroll
    for (int i = 0; i < kRows * kOwnHeads; ++i)
      weights_[i] = weight(i / 2 * 8 + lane % 4 * 2 + i % 2);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) rows_[i] = rows[kRows > 1 ? 2 * i + lane / 2 % 2 : 0];
    if (kRows == 1 && lane % 4 >= 2)
      rows_[0].range.length = 0;  // Lanes 0 and 1 have the same sums.
  }

  /// `product(i)` is an MMA's accumulator.
  __device__ void weigh(const auto& product, Sums& sums) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      sums[row][0] = sums[row][1] = 0;
#pragma unroll
      for (int i = 0; i < 2 * kOwnHeads; ++i) {
        // Twice the ReLU. An addition issues at twice the rate of a maximum, and keeps a NaN.
        const float value = product(2 * row * kOwnHeads + i);
        const float weight = weights_[row * kOwnHeads + i / 4 * 2 + i % 2];
        float& sum = sums[row][i / 2 % 2];
        sum = fmaf(value + fabsf(value), weight, sum);
      }
    }
  }

  /// `unit` is what the accumulators count, and `scale` that of `key`.
  __device__ void store(const Sums& sums, float unit, int key, float scale) const {
    const int lane = WarpLanes::index();
    float halves[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) halves[row] = trade(sums[row][0], sums[row][1], lane, 1);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float sum = trade(halves[2 * i], halves[kRows > 1 ? 2 * i + 1 : 0], lane, 2);
      store_score(rows_[i], key, sum * (unit / 2) * scale);
    }
  }

 private:
  static constexpr int kOwnHeads = kHeads / 4;
  static constexpr int kOwnRows = (kRows + 1) / 2;

  /// Of two lanes, the lower gets the sum of both `first`s, and the higher that of the `second`s.
  __device__ static float trade(float first, float second, int lane, int distance) {
    const bool is_higher = (lane & distance) != 0;
    return (is_higher ? second : first) +
           __shfl_xor_sync(kAllLanes, is_higher ? first : second, distance);
  }

  /// It works out every type and then selects, as branches here would hold up the next MMA.
  __device__ void store_score(const Destination& row, int key, float score) const {
    const auto [first, range] = row;
    const auto position = static_cast<unsigned>(key - range.start);
    const auto length = static_cast<unsigned>(range.length);
    const bool is_wanted = position < length;  // Keys before the range wrap round.
    void* const place = static_cast<std::byte*>(first) + position * params_.column_bytes;
    const DType dtype = params_.step.out.dtype;
    const std::uint32_t merit = merit_of(score);
    const std::uint32_t fp16 = pack_pair<__half>(score, 0);
    const std::uint32_t bf16 = pack_pair<__nv_bfloat16>(score, 0);
    const bool is_narrow = dtype == DType::bf16 || dtype == DType::fp16;
    ptx::store_word_if(is_wanted && !is_narrow, place,
                       params_.step.writes_merits() ? merit : to_bits(score));
    ptx::store_halfword_if(is_wanted && is_narrow, place, dtype == DType::fp16 ? fp16 : bf16);
  }

  const Params& params_;
  float weights_[kRows * kOwnHeads];
  Destination rows_[kOwnRows];
};

}  // namespace octavo::gpu::scoring

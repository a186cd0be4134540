// From a warp's products, of 16 keys by some rows' heads, to their scores in memory.
//
// In each eight columns of an MMA, a lane has two neighbours, for keys `lane / 4` and `lane / 4 +
// 8`. A score is always added up as (q0 + q1) + (q2 + q3), where *quarter* q has the heads 2q and
// 2q + 1 of every eight, in rising order. So it does not depend on the rows that are scored with
// it.
#pragma once

#include <type_traits>

#include "cuda/indexer/destination.cuh"

namespace octavo::gpu::scoring {

inline constexpr int kWarpKeys = 16;
inline constexpr int kQuarters = 4;

/// Adds twice the weighted ReLU. An addition issues at twice the rate of a maximum, and keeps a
/// NaN.
__device__ __forceinline__ void add_head(float& sum, float product, float weight) {
  sum = fmaf(product + fabsf(product), weight, sum);
}

/// For one row or two, whose heads are the columns in order. A lane adds up a quarter of each, and
/// then four lanes trade halves of their sums, until each has one key.
template <int kHeads, int kRows>
class TradingEpilogue {
 public:
  static constexpr int kOwnKeys = 1;
  using Sums = float[kRows][2];

  /// Which of the warp's keys this lane stores.
  __device__ static int own_key() { return WarpLanes::index() / 4 + WarpLanes::index() % 2 * 8; }

  __device__ TradingEpilogue(const Destination* rows, const auto& weight_of)
      : row_(rows[WarpLanes::index() / 2 % kRows]) {
    const int quarter = WarpLanes::index() % kQuarters;
#pragma unroll
    for (int i = 0; i < kRows * kOwnHeads; ++i) {
      weights_[i] = weight_of(i / kOwnHeads, i % kOwnHeads / 2 * 8 + quarter * 2 + i % 2);
    }
    if (kRows == 1 && quarter >= 2) row_.range.length = 0;  // Lanes 0 and 1 have the same sums.
  }

  /// `product(i)` is an MMA's accumulator.
  __device__ void weigh(const auto& product, Sums& sums) const {
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      sums[row][0] = sums[row][1] = 0;
#pragma unroll
      for (int i = 0; i < 2 * kOwnHeads; ++i) {
        add_head(sums[row][i / 2 % 2], product(2 * row * kOwnHeads + i),
                 weights_[row * kOwnHeads + i / 4 * 2 + i % 2]);
      }
    }
  }

  /// `unit` is what the accumulators count.
  __device__ void store(const Params& params, const Sums& sums, float unit, int key,
                        const float (&scales)[kOwnKeys]) const {
    float halves[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) halves[row] = trade(sums[row][0], sums[row][1], 1);
    const float score = trade(halves[0], halves[kRows - 1], 2) * (unit / 2) * scales[0];
    with_conversion(params.step, [&](auto convert) { row_.store(params, key, convert(score)); });
  }

 private:
  static_assert(kRows <= 2);
  static constexpr int kOwnHeads = kHeads / kQuarters;

  /// Of two lanes, the lower gets the sum of both `first`s, and the higher that of the `second`s.
  __device__ static float trade(float first, float second, int distance) {
    const bool is_higher = (WarpLanes::index() & distance) != 0;
    return (is_higher ? second : first) +
           __shfl_xor_sync(kAllLanes, is_higher ? first : second, distance);
  }

  Destination row_;
  float weights_[kRows * kOwnHeads];
};

/// For rows that are woven in fours: eight columns hold the same two heads of each. A lane then has
/// all the heads of one row in four, and needs no shuffles.
template <int kHeads, int kRows>
class WovenEpilogue {
 public:
  static constexpr int kOwnKeys = 2;  ///< Eight apart.
  static constexpr int kOwnRows = kRows / kWovenRows;
  using Sums = float[kOwnRows][kOwnKeys];

  __device__ static int own_key() { return WarpLanes::index() / 4; }

  __device__ WovenEpilogue(const Destination* rows, const auto& weight_of) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = i * kWovenRows + WarpLanes::index() % kWovenRows;
      rows_[i] = rows[row];
#pragma unroll
      for (int head = 0; head < kHeads; ++head) weights_[i][head] = weight_of(row, head);
    }
  }

  __device__ void weigh(const auto& product, Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kOwnRows * kOwnKeys; ++i) {
      const int row = i / kOwnKeys;
      const int key = i % kOwnKeys;
      float quarters[kQuarters] = {};
#pragma unroll
      for (int head = 0; head < kHeads; ++head) {
        add_head(quarters[head / 2 % kQuarters],
                 product(2 * row * kHeads + head / 2 * 4 + key * 2 + head % 2),
                 weights_[row][head]);
      }
      sums[row][key] = (quarters[0] + quarters[1]) + (quarters[2] + quarters[3]);
    }
  }

  __device__ void store(const Params& params, const Sums& sums, float unit, int first_key,
                        const float (&scales)[kOwnKeys]) const {
    with_conversion(params.step, [&](auto convert) {
#pragma unroll
      for (int i = 0; i < kOwnRows * kOwnKeys; ++i) {
        const int row = i / kOwnKeys;
        const int key = i % kOwnKeys;
        const float score = sums[row][key] * (unit / 2) * scales[key];
        rows_[row].store(params, first_key + 8 * key, convert(score));
      }
    });
  }

 private:
  Destination rows_[kOwnRows];
  float weights_[kOwnRows][kHeads];
};

template <int kHeads, int kRows>
using Epilogue = std::conditional_t<is_woven(kRows), WovenEpilogue<kHeads, kRows>,
                                    TradingEpilogue<kHeads, kRows>>;

}  // namespace octavo::gpu::scoring

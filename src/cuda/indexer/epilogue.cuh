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

template <int kHeads, int kRows>
class Epilogue {
 public:
  /// Which of the warp's keys this lane stores.
  __device__ static int own_key() { return WarpLanes::index() / 4 + WarpLanes::index() % 2 * 8; }

  /// `weight(column)` counts through the rows' heads.
  __device__ Epilogue(const Params& params, int group, int first_member, const auto& weight)
      : params_(params) {
    const int lane = WarpLanes::index();
#pragma unroll
    for (int i = 0; i < kRows * kOwnHeads; ++i)
      weights_[i] = weight(i / 2 * 8 + lane % 4 * 2 + i % 2);
    const int member = first_member + (kRows > 1 ? lane / 2 % 2 : 0);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const Row row(params, group, member + 2 * i);
      ranges_[i] = row.range;
      firsts_[i] = address_of(params.step.out, row.index, params.step.first_column(row.range));
    }
    if (kRows == 1 && lane % 4 >= 2) ranges_[0].length = 0;  // Lanes 0 and 1 have the same sums.
  }

  /// `product(i)` is an MMA's accumulator, and `unit` what it counts. `scale` is that of `key`.
  __device__ void store(const auto& product, float unit, int key, float scale) const {
    const int lane = WarpLanes::index();
    float sums[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float of_key[2] = {};
#pragma unroll
      for (int i = 0; i < 2 * kOwnHeads; ++i) {
        // Twice the ReLU. An addition issues at twice the rate of a maximum, and keeps a NaN.
        const float value = product(2 * row * kOwnHeads + i);
        const float weight = weights_[row * kOwnHeads + i / 4 * 2 + i % 2];
        of_key[i / 2 % 2] = fmaf(value + fabsf(value), weight, of_key[i / 2 % 2]);
      }
      sums[row] = trade(of_key[0], of_key[1], lane, 1);
    }
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const float sum = trade(sums[2 * i], sums[kRows > 1 ? 2 * i + 1 : 0], lane, 2);
      store_score(firsts_[i], ranges_[i], key, sum * (unit / 2) * scale);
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
  __device__ void store_score(void* first, Range range, int key, float score) const {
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
  Range ranges_[kOwnRows];
  void* firsts_[kOwnRows];  ///< Where each range starts in the output.
};

/// Padding has the weight 0.
__device__ __forceinline__ float weight_of(const ScoreStep& step, int row, int head) {
  return head < step.heads() ? load_float(step.queries.weights, row, head) : 0;
}

}  // namespace octavo::gpu::scoring

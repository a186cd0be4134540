// Turns a warp's sums into results, with the factors that were staged for its tile.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/sm90/load/factors.cuh"
#include "numeric/int8.hpp"

namespace octavo::gpu::sm90 {

/// `Stage` is the kernel's largest tile.
template <class Stage>
class Finisher {
 public:
  __device__ Finisher(const Params& params, const Thread& thread)
      : params_(params), thread_(thread) {}

  /// Calls `store` with the results of the block's tile number `round`.
  template <class T>
  __device__ __forceinline__ void finish(std::uint32_t round, Sums<T>& sums, Subtiles owned,
                                         auto store) const {
    if constexpr (std::is_same_v<typename T::Sum, float>) {
      if (params_.factors.any) apply<T>(round, sums, sums, owned);
      store(sums);
    } else {
      Results<T> results = {};
      apply<T>(round, sums, results, owned);
      store(results);
    }
  }

  /// For a warp with no results in this round. The wait keeps it from releasing twice in one.
  __device__ void skip(std::uint32_t round) const {
    if (!params_.factors.any) return;
    handover().wait_until_full(round);
    handover().release();
  }

 private:
  __device__ Handover handover() const { return Handover::of_factors(params_.ring, thread_); }

  template <class T>
  __device__ __forceinline__ void apply(std::uint32_t round, const Sums<T>& sums,
                                        Results<T>& results, Subtiles owned) const {
    handover().wait_until_full(round);
    if (T::kHasZeros && params_.factors.of[Factors::zero].data != nullptr) {
      apply<T, T::kHasZeros>(sums, results, owned);
    } else {
      apply<T, false>(sums, results, owned);
    }
    if constexpr (!Stage::kSplits) handover().release();
  }

  template <class T, bool kWithZeros>
  __device__ __forceinline__ void apply(const Sums<T>& sums, Results<T>& results,
                                        Subtiles owned) const {
#pragma unroll
    for (int subtile = 0; subtile < T::kSubtiles; ++subtile) {
      if (!owned.has(subtile)) continue;
      const int mma_tile = subtile / T::kSubtilesAcross;
      const int first = subtile % T::kSubtilesAcross * T::kSubtileCols / 2;
#pragma unroll
      for (int i = first; i < first + T::kSubtileCols / 2; ++i) {
        const auto factor = [&](int kind) { return factor_of<T>(kind, mma_tile, i); };
        float bias = factor(Factors::bias);
        if (kWithZeros) bias = int8::offset(factor(Factors::zero), factor(Factors::row_sum), bias);
        // As `int8::result`, for sums of either type.
        results[mma_tile][i] =
            fmaf(static_cast<float>(sums[mma_tile][i]),
                 factor(Factors::channel_scale) * factor(Factors::token_scale), bias);
      }
    }
  }

  /// For sum `i`. Once unrolled, sums that share a factor or a pair of them share its load.
  template <class T>
  __device__ __forceinline__ float factor_of(int kind, int mma_tile, int i) const {
    const float* factors = staged_factors<Stage>(params_.ring, thread_, kind);
    if (is_by_token(kind) != T::kSwapped) {
      return factors[thread_.warp_row<T>(mma_tile) + thread_.row() + i / 2 % 2 * 8];
    }
    const float2 pair =
        *reinterpret_cast<const float2*>(factors + thread_.col() + i / 4 * kFragmentCols);
    return i % 2 == 0 ? pair.x : pair.y;
  }

  const Params& params_;
  const Thread& thread_;
};

}  // namespace octavo::gpu::sm90

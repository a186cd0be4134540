// Where a row's scores go, and in which type.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/indexer/share.cuh"
#include "cuda/ptx/store.cuh"

namespace octavo::gpu::scoring {

struct alignas(16) Destination {
  void* first;  ///< For the first key of the range.
  Range range;

  /// A guessed job may end before the row does, and what it loads beyond its end is not the row's.
  __device__ static Destination of(const Params& params, const Row& row, const Job& job) {
    Range range = row.load_range(params);
    range.length = max(min(range.length, job.end - range.start), 0);
    return {address_of(params.step.out, row.index, params.step.first_column(range)), range};
  }

  /// Does nothing for a key outside the range.
  template <class Bits>
  __device__ void store(const Params& params, int key, Bits bits) const {
    const auto position = static_cast<unsigned>(key - range.start);  // Earlier keys wrap round.
    const auto length = static_cast<unsigned>(range.length);
    void* const place = static_cast<std::byte*>(first) + position * params.column_bytes;
    ptx::store_if(position < length, place, bits);
  }
};

/// Calls `body(convert)`, where `convert` makes the bits that the output holds for a score.
__device__ __forceinline__ void with_conversion(const ScoreStep& step, const auto& body) {
  if (step.writes_merits()) {
    body([](float score) { return merit_of(score); });
  } else if (step.out.dtype == DType::fp32) {
    body([](float score) { return to_bits(score); });
  } else {
    body([&](float score) {
      return static_cast<std::uint16_t>(step.out.dtype == DType::fp16
                                            ? pack_pair<__half>(score, 0)
                                            : pack_pair<__nv_bfloat16>(score, 0));
    });
  }
}

}  // namespace octavo::gpu::scoring

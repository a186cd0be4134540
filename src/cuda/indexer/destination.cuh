// Where a row's scores go, and in which type.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/indexer/share.cuh"

namespace octavo::gpu::scoring {

struct alignas(16) Destination {
  void* first;  ///< For the first key of the range.
  Range range;

  __device__ static Destination of(const ScoreStep& step, const Row& row) {
    return {address_of(step.out, row.index, step.first_column(row.range)), row.range};
  }

  /// Does nothing for a key outside the range.
  template <class Bits>
  __device__ void store(const Params& params, int key, Bits bits) const {
    const auto position = static_cast<unsigned>(key - range.start);  // Earlier keys wrap round.
    const auto length = static_cast<unsigned>(range.length);
    // A pointer that has passed through shared memory is no longer known to be global.
    __builtin_assume(__isGlobal(first));
    void* const place = static_cast<std::byte*>(first) + position * params.column_bytes;
    if (position < length) *static_cast<Bits*>(place) = bits;
  }
};

/// Calls `body(convert)`, where `convert` makes the bits that the output holds for a score.
__device__ __forceinline__ void with_conversion(const ScoreStep& step, const auto& body) {
  if (step.writes_merits()) {
    body([](float score) { return merit_of(score); });
  } else if (step.out.dtype == DType::fp32) {
    body([](float score) { return score; });
  } else {
    body([&](float score) {
      return static_cast<std::uint16_t>(step.out.dtype == DType::fp16
                                            ? pack_pair<__half>(score, 0)
                                            : pack_pair<__nv_bfloat16>(score, 0));
    });
  }
}

}  // namespace octavo::gpu::scoring

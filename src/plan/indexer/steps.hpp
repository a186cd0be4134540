// The validated arguments of the indexer's kernels.
#pragma once

#include <cmath>
#include <cstdint>

#include "numeric/minifloat.hpp"
#include "octavo/indexer.hpp"
#include "plan/indexer/keys.hpp"
#include "plan/target.hpp"

namespace octavo::indexer {

inline constexpr int kMostSelected = 8192;

/// An integer that orders as scores do for selection. Both zeros are one, and NaN is the lowest.
OCTAVO_HOST_DEVICE std::uint32_t merit_of(float score) {
  const std::uint32_t bits = to_bits(fmaxf(score, -from_bits(kFp32Infinity)) + 0.0F);
  return bits ^ (-(bits >> 31) | ~kFp32Magnitude);
}

struct ScoreStep {
  Queries queries;
  KeyTable keys;
  Ranges ranges;
  Matrix out;  ///< Floats, or merits if it is int32.
  bool by_key = false;
  bool batch_invariant = false;
  Backend backend = Backend::reference;
  int sm_count = 0;

  OCTAVO_HOST_DEVICE int heads() const { return static_cast<int>(queries.weights.cols); }
  OCTAVO_HOST_DEVICE bool writes_merits() const { return out.dtype == DType::int32; }
  OCTAVO_HOST_DEVICE int first_column(Range range) const { return by_key ? range.start : 0; }

  ScoreStep slice(int first_row, int count) const {
    ScoreStep part = *this;
    part.queries = {
        slice_rows(queries.codes, std::int64_t{first_row} * heads(), std::int64_t{count} * heads()),
        slice_rows(queries.weights, first_row, count)};
    part.ranges = ranges.slice(first_row, count);
    if (keys.block_table.data != nullptr) {
      part.keys.block_table =
          slice_rows(keys.block_table, first_row / ranges.tokens(), part.ranges.requests());
    }
    return part;
  }
};

struct SelectStep {
  /// Rows start on cache lines and are padded to them. Those with at most `k` keys hold nothing.
  /// Afterwards they may hold anything.
  Matrix merits;
  Ranges ranges;
  Matrix out;
  Target target;

  OCTAVO_HOST_DEVICE int k() const { return static_cast<int>(out.cols); }
  OCTAVO_HOST_DEVICE bool follows_scoring() const { return ranges.max_length > k(); }
};

struct StoreStep {
  ConstMatrix keys;
  ConstMatrix slots;
  Pages pages;
  QuantizeOptions options;
};

struct GatherStep {
  KeyTable keys;
  ConstMatrix offsets;
  Matrix codes;
  Matrix scales;

  /// Where a row comes from. The page is -1 if the row belongs to no request.
  OCTAVO_HOST_DEVICE Slot source_of(int row) const {
    const int request = count_up_to(offsets, row) - 1;
    if (request < 0 || request + 1 == offsets.cols) return {-1, 0};
    const int position = row - clamp_index(load_index(offsets, 0, request), row);
    return position < keys.capacity ? keys.find(request, position) : Slot{-1, 0};
  }
};

}  // namespace octavo::indexer

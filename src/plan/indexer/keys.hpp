// Where the indexer's keys lie, and which are whose. Whatever the device's memory holds, every key
// and page that these name exists.
#pragma once

#include <cstddef>
#include <cstdint>

#include "numeric/host_device.hpp"
#include "numeric/integer.hpp"
#include "numeric/view.hpp"

namespace octavo::indexer {

inline constexpr int kMostWidth = 128;
inline constexpr int kMostHeads = 64;
inline constexpr int kMostKeys = 1 << 30;  ///< For one request. An int then has room to round up.
inline constexpr int kCodeAlignment = 16;
inline constexpr int kTallestGroup = 8;  ///< The rows that one block of a GPU scores together.

struct Slot {
  int page;
  int key;  ///< Within the page.
};

/// Ragged keys are one long page.
template <class Memory>
struct BasicPages {
  BasicMatrix<Memory> codes;   ///< The first page's.
  std::int64_t stride = 0;     ///< In bytes.
  BasicMatrix<Memory> scales;  ///< A row for each page.
  Divisor keys;                ///< In each page.

  OCTAVO_HOST_DEVICE int count() const { return static_cast<int>(scales.rows); }
  OCTAVO_HOST_DEVICE int width() const { return static_cast<int>(codes.cols); }
  OCTAVO_HOST_DEVICE std::int64_t slots() const { return scales.rows * scales.cols; }

  OCTAVO_HOST_DEVICE Slot slot_at(std::int64_t index) const {
    return {static_cast<int>(index / keys.value()), static_cast<int>(index % keys.value())};
  }

  OCTAVO_HOST_DEVICE auto* codes_at(Slot slot) const {
    return element<std::uint8_t>(codes, slot.key, 0) + slot.page * stride;
  }

  OCTAVO_HOST_DEVICE auto* scale_at(Slot slot) const {
    return element<float>(scales, slot.page, slot.key);
  }
};

using Pages = BasicPages<void>;

/// Each request's keys, by their position in it.
struct KeyTable : BasicPages<const void> {
  ConstMatrix block_table{};  ///< Null data for ragged keys.
  int capacity = 0;           ///< The positions that a request has.

  OCTAVO_HOST_DEVICE Slot find(int request, int position) const {
    if (block_table.data == nullptr) return {0, position};
    const std::int64_t page = load_index(block_table, request, keys.quotient(position));
    return {clamp_index(page, count() - 1), keys.remainder(position)};
  }
};

/// An index of either type, cut to the range from 0 to `kMaxExtent`.
OCTAVO_HOST_DEVICE int load_extent(const ConstMatrix& indices, int row, int col) {
#ifdef __CUDA_ARCH__
  // Word by word, as a choice between two loads would wait for each before the next row's.
  const int words = indices.dtype == DType::int64 ? 2 : 1;
  const int* const index =
      static_cast<const int*>(indices.data) +
      (row * (indices.row_stride * words) + col * (indices.col_stride * words));
  const int low = index[0];
  const int high = words > 1 ? index[1] : 0;
  if (high < 0 || (low < 0 && words == 1)) return 0;
  return high > 0 || low < 0 ? kMaxExtent : low;
#else
  return clamp_index(load_index(indices, row, col), kMaxExtent);
#endif
}

struct Range {
  int start = 0;
  int length = 0;

  OCTAVO_HOST_DEVICE int end() const { return start + length; }
};

/// Each row's keys. Ragged keys count as one request, whose tokens are all the rows.
struct Ranges {
  ConstMatrix starts;  ///< Null data where all are 0.
  ConstMatrix ends;    ///< `[requests, tokens]`
  bool is_causal;      ///< `ends` repeats the last token's, and the others' must be worked out.
  int capacity;
  int max_length;
  int skipped = 0;  ///< Rows that have no more keys than this count as empty.

  OCTAVO_HOST_DEVICE int requests() const { return static_cast<int>(ends.rows); }
  OCTAVO_HOST_DEVICE int tokens() const { return static_cast<int>(ends.cols); }
  OCTAVO_HOST_DEVICE int rows() const { return requests() * tokens(); }

  OCTAVO_HOST_DEVICE Range of(int request, int token) const {
    // There is no branch, so that a GPU waits for several rows' loads together.
    const bool has_starts = starts.data != nullptr;
    const int first = load_extent(has_starts ? starts : ends, 0, token) & (has_starts ? -1 : 0);
    const int later = is_causal ? tokens() - 1 - token : 0;
    const int claimed = load_extent(ends, request, token) - later;
    const int end = clamp_index(claimed, capacity);
    const int start = clamp_index(first, end);
    const int length = end - start < max_length ? end - start : max_length;
    return {start, length > skipped ? length : 0};
  }

  OCTAVO_HOST_DEVICE Range of_row(int row) const { return of(row / tokens(), row % tokens()); }

  /// Of paged keys, only whole requests.
  Ranges slice(int first_row, int count) const {
    Ranges part = *this;
    if (starts.data == nullptr) {
      part.ends = slice_rows(ends, first_row / tokens(), count / tokens());
    } else {
      part.starts = transposed(slice_rows(transposed(starts), first_row, count));
      part.ends = transposed(slice_rows(transposed(ends), first_row, count));
    }
    return part;
  }
};

}  // namespace octavo::indexer

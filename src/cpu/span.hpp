// Where a span's columns lie in the operands.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/kernels.hpp"
#include "cpu/row_source.hpp"
#include "numeric/integer.hpp"

namespace octavo::cpu {

/// Neighbouring segments. Once widened, each takes as much room as the first.
class Span {
 public:
  /// `first` is the end of the span before.
  Span(int first, int k, int block_cols, int most_cols) {
    segments_[0] = segment_at(first, k, block_cols, most_cols);
    segment_cols_ = round_up(segments_[0].count, kLaneCodes);
    for (; size_ < std::min(kSpanSegments, most_cols / segment_cols_) && end() < k; ++size_) {
      segments_.at(size_) = segment_at(end(), k, block_cols, most_cols);
      if (segments_.at(size_).count > segment_cols_) break;
    }
  }

  std::span<const Segment> segments() const { return std::span(segments_).first(size_); }
  int first() const { return segments_[0].first; }
  int end() const { return segments().back().end(); }
  int segment_cols() const { return segment_cols_; }

  /// With the padding.
  int cols() const {
    return (size_ - 1) * segment_cols_ + round_up(segments().back().count, kLaneCodes);
  }

  /// The span's part of the rows, padded to a `multiple` of columns: the matrix's own memory if it
  /// already lies so, and otherwise `gathered`.
  Rows rows_of(const RowSource& source, int row, int rows, int multiple,
               std::vector<std::uint8_t>& gathered) const {
    const int padded = round_up(cols(), multiple);
    if (source.has_neighbouring_cols() && end() - first() == padded) {
      return source.rows(row, rows, first());
    }
    const std::ptrdiff_t stride = source.bytes(padded);
    gathered.assign(rows * stride, 0);
    std::uint8_t* place = gathered.data();
    for (const Segment& segment : segments()) {
      source.gather(row, rows, segment.first, segment.count, place, stride);
      place += source.bytes(segment_cols_);
    }
    return {gathered.data(), stride, rows};
  }

 private:
  std::array<Segment, kSpanSegments> segments_{};
  int size_ = 1;
  int segment_cols_;
};

}  // namespace octavo::cpu

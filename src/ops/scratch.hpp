// Quantised activations in a workspace. Tall inputs pass through it in several batches.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"

namespace octavo::ops {

class Scratch {
 public:
  /// Each row has this many fp32 values beside its codes.
  Scratch(const ConstMatrix& x, std::int64_t floats)
      : cols_(x.cols),
        floats_(floats),
        code_stride_(round_up(x.cols, kAlignment)),
        row_bytes_(code_stride_ + floats * size_of(DType::fp32)),
        rows_(batch_rows(x.rows, row_bytes_)) {}

  std::int64_t rows() const { return rows_; }
  std::size_t bytes() const { return rows_ * row_bytes_ + kAlignment; }

  /// The codes, and the floats. With no workspace they have no data, which is enough for a plan.
  std::pair<Matrix, Matrix> place(std::span<std::byte> workspace, std::int64_t rows,
                                  DType dtype) const {
    void* codes = workspace.data();
    std::size_t space = workspace.size();
    std::align(kAlignment, rows * row_bytes_, codes, space);
    void* floats =
        codes != nullptr ? static_cast<std::byte*>(codes) + rows * code_stride_ : nullptr;
    return {{codes, dtype, rows, cols_, code_stride_}, {floats, DType::fp32, rows, floats_}};
  }

 private:
  static constexpr std::int64_t kLimit = 32'000'000;
  static constexpr std::int64_t kAlignment = 128;  // Rows start on cache lines, as TMA likes them.

  /// Batches of about equal height, in whole tiles of the tallest kernel where that is possible.
  static std::int64_t batch_rows(std::int64_t rows, std::int64_t row_bytes) {
    constexpr std::int64_t kTallestTile = 256;
    if (rows * row_bytes + kAlignment <= kLimit || rows == 0) return rows;
    const std::int64_t most = std::max<std::int64_t>((kLimit - kAlignment) / row_bytes, 1);
    if (most < kTallestTile) return most;
    const std::int64_t batches = ceil_div(rows, most - most % kTallestTile);
    return round_up(ceil_div(rows, batches), kTallestTile);
  }

  std::int64_t cols_;
  std::int64_t floats_;
  std::int64_t code_stride_;
  std::int64_t row_bytes_;
  std::int64_t rows_;
};

}  // namespace octavo::ops

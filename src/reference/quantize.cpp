#include <algorithm>
#include <cstdint>

#include "numeric/scale.hpp"
#include "reference/element.hpp"
#include "reference/reference.hpp"

namespace octavo::reference {
namespace {

/// Calls `visit(row, col)` for each element of block `(i, j)`.
template <class Visit>
void for_each_in_block(const ConstQuantized& matrix, std::int64_t i, std::int64_t j, Visit visit) {
  const Block block = matrix.block;
  const std::int64_t row_end = std::min((i + 1) * block.rows, matrix.codes.rows);
  const std::int64_t col_end = std::min((j + 1) * block.cols, matrix.codes.cols);
  for (std::int64_t row = i * block.rows; row < row_end; ++row) {
    for (std::int64_t col = j * block.cols; col < col_end; ++col) visit(row, col);
  }
}

}  // namespace

void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options) {
  for (std::int64_t i = 0; i < out.scales.rows; ++i) {
    for (std::int64_t j = 0; j < out.scales.cols; ++j) {
      float amax = 0;
      for_each_in_block(out, i, j, [&](std::int64_t row, std::int64_t col) {
        amax = max_magnitude(amax, load(x, row, col));
      });
      const float scale = block_scale(amax, options);
      store(out.scales, i, j, scale);
      for_each_in_block(out, i, j, [&](std::int64_t row, std::int64_t col) {
        store(out.codes, row, col, load(x, row, col) / scale);
      });
    }
  }
}

void dequantize(const ConstQuantized& x, const Matrix& out) {
  for (std::int64_t i = 0; i < x.scales.rows; ++i) {
    for (std::int64_t j = 0; j < x.scales.cols; ++j) {
      const float scale = load(x.scales, i, j);
      for_each_in_block(x, i, j, [&](std::int64_t row, std::int64_t col) {
        store(out, row, col, load(x.codes, row, col) * scale);
      });
    }
  }
}

}  // namespace octavo::reference

// Quantising and dequantising, block by block.
#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/backend.hpp"
#include "cpu/blocks.hpp"
#include "cpu/threads.hpp"
#include "numeric/scale.hpp"

namespace octavo::cpu {
namespace {

/// The part of a matrix that one scale covers.
class BlockRows {
 public:
  BlockRows(const ConstQuantized& matrix, At block)
      : first_{block.row * matrix.block.rows, block.col * matrix.block.cols},
        end_row_(std::min(first_.row + matrix.block.rows, matrix.codes.rows)),
        cols_(std::min(matrix.block.cols, matrix.codes.cols - first_.col)) {}

  /// Calls `visit(at, count)` on each row's share.
  void for_each(const auto& visit) const {
    for (std::int64_t row = first_.row; row < end_row_; ++row) visit(At{row, first_.col}, cols_);
  }

 private:
  At first_;
  std::int64_t end_row_;
  std::int64_t cols_;
};

void for_each_block(const ConstQuantized& matrix, std::int64_t first, std::int64_t end,
                    const auto& visit) {
  At block{first / matrix.scales.cols, first % matrix.scales.cols};
  for (std::int64_t i = first; i < end; ++i) {
    visit(block, BlockRows(matrix, block));
    if (++block.col == matrix.scales.cols) block = {block.row + 1, 0};
  }
}

void dequantize_run(const ConstMatrix& codes, At at, std::int64_t count, float scale,
                    const Matrix& out, const RowKernels& rows) {
  alignas(kLineBytes) std::array<float, 4096> buffer;  // Stays in L1.
  for (const std::int64_t end = at.col + count; at.col < end; at.col += std::ssize(buffer)) {
    const auto values = std::span(buffer).first(std::min(std::ssize(buffer), end - at.col));
    rows.load(codes, at, values);
    for (float& value : values) value *= scale;
    rows.store(out, at, values);
  }
}

void share_blocks(const ConstQuantized& matrix, const Host& host, const auto& visit) {
  for_each_range(host.executor, matrix.scales.rows * matrix.scales.cols,
                 matrix.block.rows * matrix.block.cols, visit);
}

}  // namespace

void quantize_blocks(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
                     std::int64_t first, std::int64_t end, const RowKernels& rows) {
  for_each_block(out, first, end, [&](At block, const BlockRows& runs) {
    float amax = 0;
    runs.for_each([&](At at, std::int64_t count) { amax = rows.amax({x, at, count}, amax); });
    const float scale = block_scale(amax, options);
    *element<float>(out.scales, block.row, block.col) = scale;
    runs.for_each(
        [&](At at, std::int64_t count) { rows.encode({x, at, count}, scale, out.codes, at); });
  });
}

void quantize_row(const ConstMatrix& x, const Quantized& out, std::int64_t row,
                  const QuantizeOptions& options, const RowKernels& rows) {
  if (x.cols > 0) quantize_blocks(x, slice_rows(out, row, 1), options, 0, out.scales.cols, rows);
}

void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
              const Host& host) {
  share_blocks(out, host, [&](std::int64_t first, std::int64_t end) {
    quantize_blocks(x, out, options, first, end, host.kernels.rows);
  });
}

void dequantize(const ConstQuantized& x, const Matrix& out, const Host& host) {
  share_blocks(x, host, [&](std::int64_t first, std::int64_t end) {
    for_each_block(x, first, end, [&](At block, const BlockRows& runs) {
      const float scale = *element<float>(x.scales, block.row, block.col);
      runs.for_each([&](At at, std::int64_t count) {
        dequantize_run(x.codes, at, count, scale, out, host.kernels.rows);
      });
    });
  });
}

}  // namespace octavo::cpu

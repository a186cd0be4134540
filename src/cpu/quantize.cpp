// Blocks pass through L1 in pieces, as fp32.
#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/backend.hpp"
#include "cpu/blocks.hpp"
#include "cpu/threads.hpp"
#include "numeric/scale.hpp"

namespace octavo::cpu {
namespace {

using Buffer = std::array<float, 4096>;

/// A block, which takes its pieces in turn into a buffer.
class Pieces {
 public:
  Pieces(const ConstQuantized& matrix, At block, Buffer& buffer)
      : first_{block.row * matrix.block.rows, block.col * matrix.block.cols},
        end_{std::min(first_.row + matrix.block.rows, matrix.codes.rows),
             std::min(first_.col + matrix.block.cols, matrix.codes.cols)},
        buffer_(buffer) {}

  bool is_single() const { return end_.row - first_.row == 1 && end_.col - first_.col <= kCols; }

  void for_each(const auto& visit) const {
    for (std::int64_t row = first_.row; row < end_.row; ++row) {
      for (std::int64_t col = first_.col; col < end_.col; col += kCols) {
        visit(At{row, col}, std::span(buffer_).first(std::min(kCols, end_.col - col)));
      }
    }
  }

 private:
  static constexpr std::int64_t kCols = std::tuple_size_v<Buffer>;

  At first_;
  At end_;
  Buffer& buffer_;
};

void for_each_block(const ConstQuantized& matrix, std::int64_t first, std::int64_t end,
                    const auto& visit) {
  alignas(kLineBytes) Buffer buffer;
  At block{first / matrix.scales.cols, first % matrix.scales.cols};
  for (std::int64_t i = first; i < end; ++i) {
    visit(block, Pieces(matrix, block, buffer));
    if (++block.col == matrix.scales.cols) block = {block.row + 1, 0};
  }
}

void share_blocks(const ConstQuantized& matrix, const Host& host, const auto& visit) {
  for_each_range(host.executor, matrix.scales.rows * matrix.scales.cols,
                 matrix.block.rows * matrix.block.cols, visit);
}

}  // namespace

void quantize_blocks(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
                     std::int64_t first, std::int64_t end, const RowKernels& rows) {
  for_each_block(out, first, end, [&](At block, const Pieces& pieces) {
    float amax = 0;
    pieces.for_each([&](At at, std::span<float> values) {
      rows.load(x, at, values);
      amax = rows.amax(values, amax);
    });
    const float scale = block_scale(amax, options);
    *element<float>(out.scales, block.row, block.col) = scale;
    pieces.for_each([&](At at, std::span<float> values) {
      if (!pieces.is_single()) rows.load(x, at, values);
      rows.encode(out.codes, at, values, scale);
    });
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
    for_each_block(x, first, end, [&](At block, const Pieces& pieces) {
      const float scale = *element<float>(x.scales, block.row, block.col);
      pieces.for_each([&](At at, std::span<float> values) {
        host.kernels.rows.load(x.codes, at, values);
        for (float& value : values) value *= scale;
        host.kernels.rows.store(out, at, values);
      });
    });
  });
}

}  // namespace octavo::cpu

// Reading a matmul's operands, whatever their types and strides.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "cpu/kernels.hpp"
#include "format/table.hpp"
#include "numeric/view.hpp"
#include "plan/problem.hpp"

namespace octavo::cpu {

/// Tokens, or weights in plain rows. Columns count values along K, and must start a byte.
class RowSource {
 public:
  explicit RowSource(const Tokens& a) : matrix_(a.codes), bits_(8 * size_of(a.codes.dtype)) {}
  explicit RowSource(const Weights& b)
      : matrix_(b.codes), bits_(format::description_of(b.format).code_bits) {}

  bool has_neighbouring_cols() const { return matrix_.col_stride == 1; }
  std::ptrdiff_t bytes(std::ptrdiff_t cols) const { return (cols * bits_ + 7) / 8; }

  /// At most `count` rows, where they lie.
  Rows rows(int row, int count, int col) const {
    const std::ptrdiff_t stride = matrix_.row_stride * size_of(matrix_.dtype);
    const auto* const data = static_cast<const std::uint8_t*>(matrix_.data);
    return {data + (row * stride + bytes(col) * matrix_.col_stride), stride,
            std::min(count, static_cast<int>(matrix_.rows) - row)};
  }

  /// Always inlined, as `prefetch_weights` explains.
  [[gnu::always_inline]] void prefetch(int row, int col, int cols) const {
    if (!has_neighbouring_cols()) return;
    const std::uint8_t* const first = rows(row, 1, col).first;
    for (std::ptrdiff_t i = 0; i < bytes(cols); i += kLineBytes) __builtin_prefetch(first + i);
  }

  /// Copies `cols` columns of each row to neighbouring bytes.
  void gather(int row, int count, int col, int cols, std::uint8_t* out,
              std::ptrdiff_t out_stride) const {
    const Rows source = rows(row, count, col);
    for (int i = 0; i < source.count; ++i, out += out_stride) {
      if (has_neighbouring_cols()) {
        std::copy_n(source.row(i), bytes(cols), out);
        continue;
      }
      switch (size_of(matrix_.dtype)) {
        case 1: copy_strided<1>(source.row(i), bytes(cols), out); break;
        case 2: copy_strided<2>(source.row(i), bytes(cols), out); break;
        default: copy_strided<4>(source.row(i), bytes(cols), out); break;
      }
    }
  }

 private:
  template <int kSize>
  void copy_strided(const std::uint8_t* source, std::ptrdiff_t bytes, std::uint8_t* out) const {
    const std::int64_t stride = matrix_.col_stride;
    for (std::ptrdiff_t i = 0; i < bytes; i += kSize)
      std::memcpy(out + i, source + i * stride, kSize);
  }

  const ConstMatrix& matrix_;
  int bits_;
};

/// The scales of one row's blocks. Unquantised tokens have none, and so 1 throughout.
class RowScales {
 public:
  RowScales() = default;
  RowScales(const ConstQuantized& operand, int row) {
    if (operand.scales.data == nullptr) return;
    first_ = element<float>(operand.scales, row / static_cast<int>(operand.block.rows), 0);
    stride_ = operand.scales.col_stride;
  }

  float operator[](int block) const { return first_[block * stride_]; }

 private:
  static constexpr float kOne = 1;

  const float* first_ = &kOne;
  std::ptrdiff_t stride_ = 0;
};

}  // namespace octavo::cpu

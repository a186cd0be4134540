// Lays out a workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"

namespace octavo {

/// Hands out pieces of aligned memory. With no memory it only measures them.
class Carver {
 public:
  static constexpr std::int64_t kAlignment = 128;  // Rows start on cache lines, as TMA likes them.

  explicit Carver(std::byte* memory) : memory_(memory) {}

  std::int64_t used() const { return used_; }

  std::byte* take(std::int64_t bytes) {
    std::byte* piece = memory_ != nullptr ? memory_ + used_ : nullptr;
    used_ += round_up(bytes, kAlignment);
    return piece;
  }

  template <class T>
  T* array(std::int64_t count) {
    return reinterpret_cast<T*>(take(count * static_cast<std::int64_t>(sizeof(T))));
  }

  Matrix matrix(DType dtype, std::int64_t rows, std::int64_t cols) {
    const std::int64_t stride = round_up(cols, kAlignment / size_of(dtype));
    return {take(rows * stride * size_of(dtype)), dtype, rows, cols, stride};
  }

  Matrix packed_floats(std::int64_t rows, std::int64_t cols) {
    return {take(rows * cols * size_of(DType::fp32)), DType::fp32, rows, cols};
  }

  /// A matmul's inputs. Only 8-bit ones have scales.
  Quantized inputs(DType dtype, std::int64_t rows, std::int64_t cols, std::int64_t block_cols) {
    Quantized result{matrix(dtype, rows, cols), {}, {1, block_cols}};
    if (size_of(dtype) == 1) result.scales = packed_floats(rows, ceil_div(cols, block_cols));
    return result;
  }

 private:
  std::byte* memory_;
  std::int64_t used_ = 0;
};

}  // namespace octavo

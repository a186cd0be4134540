// Addressing within matrix views.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "numeric/host_device.hpp"
#include "octavo/matrix.hpp"

namespace octavo {

OCTAVO_HOST_DEVICE constexpr int size_of(DType dtype) {
  if (dtype == DType::fp8 || dtype == DType::int8 || dtype == DType::e8m0) return 1;
  if (dtype == DType::int64) return 8;
  return dtype == DType::fp32 || dtype == DType::int32 ? 4 : 2;
}

inline const char* name_of(DType dtype) {
  constexpr std::array kNames = {"fp8", "bf16", "fp16", "fp32", "int32", "int64", "int8", "e8m0"};
  const auto index = static_cast<std::size_t>(dtype);
  return index < kNames.size() ? kNames.at(index) : "an unknown type";
}

/// Element `(row, col)` of a matrix that is known to hold `T`.
template <class T, class Memory>
OCTAVO_HOST_DEVICE auto* element(const BasicMatrix<Memory>& matrix, std::int64_t row,
                                 std::int64_t col) {
  using Element = std::conditional_t<std::is_const_v<Memory>, const T, T>;
  return static_cast<Element*>(matrix.data) + (row * matrix.row_stride + col * matrix.col_stride);
}

/// Element `(row, col)` of a matrix of any type.
template <class Memory>
OCTAVO_HOST_DEVICE Memory* address_of(const BasicMatrix<Memory>& matrix, std::int64_t row,
                                      std::int64_t col) {
  const std::int64_t size = size_of(matrix.dtype);
  return element<std::byte>(matrix, row * size, col * size);
}

/// Element `(row, col)` of a matrix of int32 or int64.
OCTAVO_HOST_DEVICE std::int64_t load_index(const ConstMatrix& matrix, std::int64_t row,
                                           std::int64_t col) {
  return matrix.dtype == DType::int64 ? *element<std::int64_t>(matrix, row, col)
                                      : *element<std::int32_t>(matrix, row, col);
}

/// How many of a row of rising indices are at most `value`.
OCTAVO_HOST_DEVICE int count_up_to(const ConstMatrix& indices, std::int64_t value) {
  int low = 0;
  for (auto high = static_cast<int>(indices.cols); low < high;) {
    const int middle = low + (high - low) / 2;
    if (load_index(indices, 0, middle) <= value) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

template <class Memory>
OCTAVO_HOST_DEVICE BasicMatrix<Memory> slice_rows(BasicMatrix<Memory> matrix, std::int64_t first,
                                                  std::int64_t count) {
  if (matrix.cols > 0) matrix.data = address_of(matrix, first, 0);
  matrix.rows = count;
  return matrix;
}

/// For blocks that are one row high.
template <class Memory>
OCTAVO_HOST_DEVICE BasicQuantized<Memory> slice_rows(const BasicQuantized<Memory>& matrix,
                                                     std::int64_t first, std::int64_t count) {
  return {slice_rows(matrix.codes, first, count), slice_rows(matrix.scales, first, count),
          matrix.block};
}

/// One of a stack's matrices, which lie `stride` elements apart. Null data stays null.
OCTAVO_HOST_DEVICE ConstMatrix of_expert(ConstMatrix first, int expert, std::int64_t stride) {
  if (first.data != nullptr) {
    first.data = static_cast<const std::byte*>(first.data) + expert * stride * size_of(first.dtype);
  }
  return first;
}

/// For matrices that follow each other.
OCTAVO_HOST_DEVICE ConstMatrix of_expert(const ConstMatrix& first, int expert) {
  return of_expert(first, expert, first.rows * first.row_stride);
}

OCTAVO_HOST_DEVICE ConstMatrix transposed(const ConstMatrix& matrix) {
  return {matrix.data, matrix.dtype,      matrix.cols,
          matrix.rows, matrix.col_stride, matrix.row_stride};
}

/// Otherwise it holds floats in place of codes, and has no scales.
template <class Memory>
OCTAVO_HOST_DEVICE bool has_codes(const BasicQuantized<Memory>& matrix) {
  return matrix.codes.dtype == DType::fp8;
}

inline bool is_empty(const ConstMatrix& matrix) { return matrix.rows == 0 || matrix.cols == 0; }

/// Whether each row is contiguous and starts on a multiple of `bytes`.
inline bool has_aligned_rows(const ConstMatrix& matrix, int bytes) {
  return matrix.col_stride == 1 && reinterpret_cast<std::uintptr_t>(matrix.data) % bytes == 0 &&
         matrix.row_stride * size_of(matrix.dtype) % bytes == 0;
}

}  // namespace octavo

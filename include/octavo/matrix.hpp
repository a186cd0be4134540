// Views of the caller's memory. Octavo never owns or allocates an operand.
#pragma once

#include <concepts>
#include <cstdint>

namespace octavo {

/// `fp8` is E4M3 without infinities: its largest value is 448. `e8m0` is a power of two, and is
/// only for MXFP4's scales.
enum class DType : std::uint8_t { fp8, bf16, fp16, fp32, int32, int64, int8, e8m0 };

/// A strided matrix. Strides count elements; left out, they describe packed rows.
template <class Memory>
struct BasicMatrix {
  Memory* data = nullptr;
  DType dtype = DType::fp32;
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t row_stride = cols;
  std::int64_t col_stride = 1;

  /// Adding const is implicit, as it is for pointers.
  template <std::same_as<const void> Const>
  constexpr operator BasicMatrix<Const>() const {  // NOLINT(*-explicit-constructor)
    return {data, dtype, rows, cols, row_stride, col_stride};
  }
};

using Matrix = BasicMatrix<void>;
using ConstMatrix = BasicMatrix<const void>;

/// The values that share one scale. Blocks at the matrix's edges may be short.
struct Block {
  std::int64_t rows = 1;
  std::int64_t cols = 128;
};

/// FP8 codes with an fp32 scale for each block. A value is `code * scale`.
template <class Memory>
struct BasicQuantized {
  BasicMatrix<Memory> codes;
  BasicMatrix<Memory> scales;  ///< `[ceil(rows / block.rows), ceil(cols / block.cols)]`
  Block block;

  /// Adding const is implicit, as it is for pointers.
  template <std::same_as<const void> Const>
  constexpr operator BasicQuantized<Const>() const {  // NOLINT(*-explicit-constructor)
    return {codes, scales, block};
  }
};

using Quantized = BasicQuantized<void>;
using ConstQuantized = BasicQuantized<const void>;

}  // namespace octavo

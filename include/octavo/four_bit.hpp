// INT4, MXFP4 and NVFP4 weights: as checkpoints store them, and repacked for the kernels.
//
//   w[n, k] = (value(code[n, k]) - zero[n, k / G]) * scale[n, k / G] * global_scale[n]
#pragma once

#include <concepts>
#include <cstdint>

#include "octavo/matrix.hpp"

namespace octavo {

/// The scales' type tells the formats apart.
struct FourBitFormat {
  std::int64_t group_size = 0;  ///< `G`: a multiple of 16, or at least K.
  DType scale_type = DType::bf16;
  bool has_zeros = false;
  /// A promise that lets FP8 inputs multiply MXFP4. In each aligned 128 values of a channel, no
  /// group with a value other than zero has a scale under 2^-11 of the largest.
  bool has_close_scales = false;

  /// Codes from 0 to 15, with bf16, fp16 or fp32 scales. Without zeros, each zero is 8.
  static constexpr FourBitFormat int4(std::int64_t group_size, DType scale_type, bool has_zeros) {
    return {group_size, scale_type, has_zeros};
  }
  /// E2M1 codes with E8M0 scales.
  static constexpr FourBitFormat mxfp4() { return {32, DType::e8m0}; }
  /// E2M1 codes with FP8 scales that are not negative, and a global scale for each channel.
  static constexpr FourBitFormat nvfp4() { return {16, DType::fp8}; }

  bool operator==(const FourBitFormat&) const = default;
};

/// `[N, K]` weights as they are stored. The matrices may have any strides.
template <class Memory>
struct BasicFourBit {
  BasicMatrix<Memory> codes;    ///< int8 `[N, ceil(K / 2)]`, with even columns in the low nibbles.
  BasicMatrix<Memory> scales;   ///< `[N, ceil(K / G)]`
  BasicMatrix<Memory> zeros{};  ///< int8, shaped like `scales`. Only the low nibbles count.
  BasicMatrix<Memory> global_scales{};  ///< fp32 `[N, 1]`, for NVFP4 alone.

  /// Adding const is implicit, as it is for pointers.
  template <std::same_as<const void> Const>
  constexpr operator BasicFourBit<Const>() const {  // NOLINT(*-explicit-constructor)
    return {codes, scales, zeros, global_scales};
  }
};

using FourBit = BasicFourBit<void>;
using ConstFourBit = BasicFourBit<const void>;

/// The same weights in the kernels' own order. That may change between releases: never store it.
template <class Memory>
struct BasicRepacked {
  BasicMatrix<Memory> records;         ///< int8, with rows that start on multiples of 16 bytes.
  BasicMatrix<Memory> channel_scales;  ///< fp32 `[N, 1]`

  /// Adding const is implicit, as it is for pointers.
  template <std::same_as<const void> Const>
  constexpr operator BasicRepacked<Const>() const {  // NOLINT(*-explicit-constructor)
    return {records, channel_scales};
  }
};

using Repacked = BasicRepacked<void>;
using ConstRepacked = BasicRepacked<const void>;

/// The types and shapes that `[rows, cols]` weights take once repacked. The data are null.
Repacked repacked_shapes(const FourBitFormat& format, std::int64_t rows, std::int64_t cols);

}  // namespace octavo

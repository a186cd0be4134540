// Conversion to INT8 with a scale for each row, alone or fused with the step before it.
#pragma once

#include <concepts>
#include <optional>

#include "octavo/context.hpp"
#include "octavo/matrix.hpp"

namespace octavo {

/// A value is `code * scale`.
template <class Memory>
struct BasicInt8Rows {
  BasicMatrix<Memory> codes;
  BasicMatrix<Memory> scales;  ///< `[rows, 1]`, in bf16, fp16 or fp32.
  /// Likewise, or null data: each row's sum once quantised, which per-channel weights need.
  BasicMatrix<Memory> sums{};

  /// Adding const is implicit, as it is for pointers.
  template <std::same_as<const void> Const>
  constexpr operator BasicInt8Rows<Const>() const {  // NOLINT(*-explicit-constructor)
    return {codes, scales, sums};
  }
};

using Int8Rows = BasicInt8Rows<void>;
using ConstInt8Rows = BasicInt8Rows<const void>;

struct Int8Options {
  float floor = 1e-4F;  ///< The least magnitude that a row is scaled for.
};

/// Quantises bf16, fp16 or fp32 `x`.
void quantize_int8(const ConstMatrix& x, const Int8Rows& out, const Int8Options& options = {},
                   const Context& context = {});

struct SiluMulInt8Options {
  std::optional<float> limit{};
  Int8Options quantize{};
};

/// The values are those of `silu_mul_quantize`.
void silu_mul_quantize_int8(const ConstMatrix& gate_up, const Int8Rows& out,
                            const SiluMulInt8Options& options = {}, const Context& context = {});

struct RmsNormInt8Options {
  float epsilon = 1e-6F;
  std::optional<Matrix> residual{};
  Int8Options quantize{};
};

/// The values are those of `rms_norm_quantize`.
void rms_norm_quantize_int8(const ConstMatrix& x, const ConstMatrix& weight, const Int8Rows& out,
                            const RmsNormInt8Options& options = {}, const Context& context = {});

}  // namespace octavo

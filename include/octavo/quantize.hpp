// Conversion to and from block-scaled FP8.
#pragma once

#include <cstdint>

#include "octavo/context.hpp"
#include "octavo/matrix.hpp"

namespace octavo {

/// Both formats are stored as fp32; `ue8m0` rounds each scale up to a power of two.
enum class ScaleFormat : std::uint8_t { fp32, ue8m0 };

struct QuantizeOptions {
  ScaleFormat scale_format = ScaleFormat::fp32;
  float floor = 1e-4F;  ///< The least magnitude that a block is scaled for.
};

/// Quantises bf16, fp16 or fp32 `x`. The strides of `out.scales` choose the scale layout.
void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options = {},
              const Context& context = {});

/// Writes `code * scale` to bf16, fp16 or fp32 `out`.
void dequantize(const ConstQuantized& x, const Matrix& out, const Context& context = {});

}  // namespace octavo

// Quantisers fused with the step that comes before them. Their blocks are one row high.
#pragma once

#include <optional>

#include "octavo/context.hpp"
#include "octavo/matrix.hpp"
#include "octavo/quantize.hpp"

namespace octavo {

struct SiluMulOptions {
  std::optional<float> limit{};  ///< First holds the gate below this, and `up` within it.
  /// `[1, E]`, as in `Groups::masked`. Rows beyond the counts are neither read nor written.
  std::optional<ConstMatrix> counts{};
  QuantizeOptions quantize{};
};

/// Quantises `silu(gate) * up`. Each row of `gate_up` holds its gate and then its `up`.
void silu_mul_quantize(const ConstMatrix& gate_up, const Quantized& out,
                       const SiluMulOptions& options = {}, const Context& context = {});

struct RmsNormOptions {
  float epsilon = 1e-6F;
  /// Of the type and shape of `x`, which is added to it in place. The sum is what is normalised.
  std::optional<Matrix> residual{};
  QuantizeOptions quantize{};
};

/// Quantises `x / sqrt(mean(x^2) + epsilon) * weight` for each row. `weight` is `[1, cols]`.
void rms_norm_quantize(const ConstMatrix& x, const ConstMatrix& weight, const Quantized& out,
                       const RmsNormOptions& options = {}, const Context& context = {});

}  // namespace octavo

#include "octavo/fused.hpp"

#include <cmath>

#include "numeric/view.hpp"
#include "ops/groups.hpp"
#include "ops/quantize.hpp"
#include "ops/steps.hpp"
#include "ops/target.hpp"

namespace octavo {
namespace {

Quantized check_fused(const ops::NamedMatrix& source, std::int64_t cols, const Quantized& out,
                      const QuantizeOptions& options) {
  ops::check_row_blocks({"out", "block"}, out.block);
  return ops::check_quantizer(source, cols, out, options);
}

void check_apart(const Quantized& out, const ops::NamedMatrix& other) {
  ops::check_writable({"out", "codes"}, out.codes, {other});
  ops::check_writable({"out", "scales"}, out.scales, {other});
}

}  // namespace

void silu_mul_quantize(const ConstMatrix& gate_up, const Quantized& out,
                       const SiluMulOptions& options, const Context& context) {
  if (gate_up.cols % 2 != 0) ops::refuse({"gate_up"}, "expected an even width, got ", gate_up.cols);
  const SiluMulStep step{
      .gate_up = gate_up,
      .out = check_fused({{"gate_up"}, gate_up}, gate_up.cols / 2, out, options.quantize),
      .limit = ops::check_limit(options.limit),
      .counts = options.counts.value_or(ConstMatrix{}),
      .options = options.quantize};
  const Target target = ops::target_of(context);
  if (options.counts) {
    const Groups groups = Groups::masked(step.counts);
    ops::check_groups(groups, step.counts.cols, gate_up.rows);
    check_apart(out, {{"counts"}, step.counts});
    ops::check_group_values(groups, step.counts.cols, gate_up.rows, context);
  }
  if (!is_empty(gate_up)) ops::run_step(step, target, context);
}

void rms_norm_quantize(const ConstMatrix& x, const ConstMatrix& weight, const Quantized& out,
                       const RmsNormOptions& options, const Context& context) {
  const RmsNormStep step{.x = x,
                         .residual = options.residual.value_or(Matrix{}),
                         .weight = weight,
                         .out = check_fused({{"x"}, x}, x.cols, out, options.quantize),
                         .epsilon = options.epsilon,
                         .options = options.quantize};
  ops::check_floats({"weight"}, weight);
  ops::check_shape({"weight"}, weight, 1, x.cols);
  check_apart(out, {{"weight"}, weight});
  if (options.residual) {
    ops::check_typed({"residual"}, step.residual, x.dtype);
    ops::check_shape({"residual"}, step.residual, x.rows, x.cols);
    ops::check_writable({"residual"}, step.residual, {{{"x"}, x}, {{"weight"}, weight}});
    check_apart(out, {{"residual"}, step.residual});
  }
  if (!std::isfinite(options.epsilon) || options.epsilon < 0) {
    ops::refuse({"epsilon"}, "expected a finite value of at least 0, got ", options.epsilon);
  }
  const Target target = ops::target_of(context);
  if (!is_empty(x)) ops::run_step(step, target, context);
}

}  // namespace octavo

#include "octavo/fused.hpp"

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

}  // namespace

void silu_mul_quantize(const ConstMatrix& gate_up, const Quantized& out,
                       const SiluMulOptions& options, const Context& context) {
  const SiluMulStep step{
      .source = ops::check_gating(gate_up, options.limit),
      .out = check_fused({{"gate_up"}, gate_up}, gate_up.cols / 2, out, options.quantize),
      .counts = options.counts.value_or(ConstMatrix{}),
      .options = options.quantize};
  const Target target = ops::target_of(context);
  if (options.counts) {
    const Groups groups = Groups::masked(step.counts);
    ops::check_groups(groups, step.counts.cols, gate_up.rows);
    ops::check_writable({"out", "codes"}, out.codes, {{{"counts"}, step.counts}});
    ops::check_writable({"out", "scales"}, out.scales, {{{"counts"}, step.counts}});
    ops::check_group_values(groups, step.counts.cols, gate_up.rows, context);
  }
  if (!is_empty(gate_up)) ops::run_step(step, target, context);
}

void rms_norm_quantize(const ConstMatrix& x, const ConstMatrix& weight, const Quantized& out,
                       const RmsNormOptions& options, const Context& context) {
  const Quantized result = check_fused({{"x"}, x}, x.cols, out, options.quantize);
  const Norming source =
      ops::check_norming(x, weight, options.residual, options.epsilon,
                         {{{"out", "codes"}, out.codes}, {{"out", "scales"}, out.scales}});
  const RmsNormStep step{source, result, options.quantize};
  const Target target = ops::target_of(context);
  if (!is_empty(x)) ops::run_step(step, target, context);
}

}  // namespace octavo

#include "ops/quantize.hpp"

#include <cmath>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "numeric/scale.hpp"
#include "numeric/view.hpp"
#include "ops/target.hpp"
#include "ops/validate.hpp"
#include "reference/reference.hpp"

namespace octavo {

void ops::run_quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
                       const Target& target, const Context& context) {
  if (is_empty(x)) return;
  if (target.backend == Backend::reference) {
    reference::quantize(x, out, options);
  } else if (target.backend == Backend::cpu) {
    cpu::quantize(x, out, options, {target.isa, context});
  } else {
    gpu::quantize(x, out, options, context);
  }
}

void ops::check_floor(float floor) {
  if (!std::isfinite(floor) || floor < kSmallestFloor) {
    refuse({"floor"}, "expected a finite value of at least ", kSmallestFloor, ", got ", floor);
  }
}

Quantized ops::check_quantizer(const NamedMatrix& source, std::int64_t cols, const Quantized& out,
                               const QuantizeOptions& options) {
  check_floats(source.name, source.matrix);
  check_shape({"out", "codes"}, out.codes, source.matrix.rows, cols);
  const Block block = check_quantized("out", out).block;
  check_writable({"out", "codes"}, out.codes, {source});
  check_writable({"out", "scales"}, out.scales, {source, {{"out", "codes"}, out.codes}});
  check_floor(options.floor);
  return {out.codes, out.scales, block};
}

void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
              const Context& context) {
  const Quantized result = ops::check_quantizer({{"x"}, x}, x.cols, out, options);
  ops::run_quantize(x, result, options, ops::target_of(context), context);
}

void dequantize(const ConstQuantized& x, const Matrix& out, const Context& context) {
  const ConstQuantized source = ops::check_quantized("x", x);
  ops::check_floats({"out"}, out);
  ops::check_shape({"out"}, out, x.codes.rows, x.codes.cols);
  ops::check_writable({"out"}, out, {{{"x", "codes"}, x.codes}, {{"x", "scales"}, x.scales}});
  const Target target = ops::target_of(context);
  if (is_empty(out)) return;
  if (target.backend == Backend::reference) {
    reference::dequantize(source, out);
  } else if (target.backend == Backend::cpu) {
    cpu::dequantize(source, out, {target.isa, context});
  } else {
    gpu::dequantize(source, out, context);
  }
}

}  // namespace octavo

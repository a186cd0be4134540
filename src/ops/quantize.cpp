#include "ops/quantize.hpp"

#include <cmath>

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
  } else {
    gpu::quantize(x, out, options, context);
  }
}

void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
              const Context& context) {
  ops::check_floats({"x"}, x);
  ops::check_shape({"out", "codes"}, out.codes, x.rows, x.cols);
  const Quantized result{out.codes, out.scales, ops::check_quantized("out", out).block};
  ops::check_writable({"out", "codes"}, out.codes, {{{"x"}, x}});
  ops::check_writable({"out", "scales"}, out.scales, {{{"x"}, x}, {{"out", "codes"}, out.codes}});
  if (!std::isfinite(options.floor) || options.floor < kSmallestFloor) {
    ops::refuse({"floor"}, "expected a finite value of at least ", kSmallestFloor, ", got ",
                options.floor);
  }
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
  } else {
    gpu::dequantize(source, out, context);
  }
}

}  // namespace octavo

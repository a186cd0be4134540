// Quantising without the checks, for callers inside the library that made the output themselves.
#pragma once

#include "octavo/quantize.hpp"
#include "plan/problem.hpp"

namespace octavo::ops {

void run_quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
                  const Target& target, const Context& context);

}  // namespace octavo::ops

// The steps of quantising, for callers inside the library that take them one by one.
#pragma once

#include "octavo/quantize.hpp"
#include "ops/validate.hpp"
#include "plan/problem.hpp"
#include "plan/target.hpp"

namespace octavo::ops {

void check_floor(float floor);

/// For a quantiser that makes `cols` codes from each row of `source`. Returns `out` with its blocks
/// cut down to its size.
Quantized check_quantizer(const NamedMatrix& source, std::int64_t cols, const Quantized& out,
                          const QuantizeOptions& options);

void run_quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
                  const Target& target, const Context& context);

}  // namespace octavo::ops

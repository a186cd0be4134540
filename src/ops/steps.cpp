#include "ops/steps.hpp"

#include <cmath>

namespace octavo::ops {

float check_limit(std::optional<float> limit) {
  if (limit && (std::isnan(*limit) || *limit <= 0)) {
    refuse({"limit"}, "expected a positive value, got ", *limit);
  }
  return limit.value_or(0);
}

Gating check_gating(const ConstMatrix& gate_up, std::optional<float> limit) {
  if (gate_up.cols % 2 != 0) refuse({"gate_up"}, "expected an even width, got ", gate_up.cols);
  return {gate_up, check_limit(limit)};
}

Norming check_norming(const ConstMatrix& x, const ConstMatrix& weight,
                      const std::optional<Matrix>& residual, float epsilon,
                      std::initializer_list<NamedMatrix> outputs) {
  const Norming source{x, residual.value_or(Matrix{}), weight, epsilon};
  check_floats({"weight"}, weight);
  check_shape({"weight"}, weight, 1, x.cols);
  if (residual) {
    check_typed({"residual"}, *residual, x.dtype);
    check_shape({"residual"}, *residual, x.rows, x.cols);
    check_writable({"residual"}, *residual, {{{"x"}, x}, {{"weight"}, weight}});
  }
  for (const auto& [name, out] : outputs) {
    check_writable(name, out, {{{"weight"}, weight}, {{"residual"}, source.residual}});
  }
  if (!std::isfinite(epsilon) || epsilon < 0) {
    refuse({"epsilon"}, "expected a finite value of at least 0, got ", epsilon);
  }
  return source;
}

}  // namespace octavo::ops

// What the fused quantisers and the MoE layer share.
#pragma once

#include <cmath>
#include <optional>

#include "cuda/backend.hpp"
#include "ops/validate.hpp"
#include "reference/reference.hpp"

namespace octavo::ops {

/// Returns the limit as `SiluMulStep` takes it.
inline float check_limit(std::optional<float> limit) {
  if (limit && (std::isnan(*limit) || *limit <= 0)) {
    refuse({"limit"}, "expected a positive value, got ", *limit);
  }
  return limit.value_or(0);
}

template <class Step>
void run_step(const Step& step, const Target& target, const Context& context) {
  if (target.backend == Backend::reference) {
    reference::run(step);
  } else {
    gpu::run(step, context);
  }
}

}  // namespace octavo::ops

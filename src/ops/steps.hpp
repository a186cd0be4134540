// What the row quantisers, the MoE layer and the indexer share.
#pragma once

#include <initializer_list>
#include <optional>

#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "ops/validate.hpp"
#include "reference/reference.hpp"

namespace octavo::ops {

/// Returns the limit as `Gating` takes it.
float check_limit(std::optional<float> limit);

Gating check_gating(const ConstMatrix& gate_up, std::optional<float> limit);

/// `x` is already checked. `outputs` must lie apart from the weight and the residual.
Norming check_norming(const ConstMatrix& x, const ConstMatrix& weight,
                      const std::optional<Matrix>& residual, float epsilon,
                      std::initializer_list<NamedMatrix> outputs);

template <class Step>
void run_step(const Step& step, const Target& target, const Context& context) {
  if (target.backend == Backend::reference) {
    reference::run(step);
  } else if (target.backend == Backend::cpu) {
    cpu::run(step, {target.isa, context});
  } else {
    gpu::run(step, context);
  }
}

}  // namespace octavo::ops

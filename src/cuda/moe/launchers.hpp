// What turns an MoE layer, and each of its fused launches, into kernel parameters.
#pragma once

#include "cuda/launchers.hpp"
#include "numeric/view.hpp"
#include "plan/moe_problem.hpp"

namespace octavo::plan {
namespace streamed {
struct Launch;
}
namespace tiled {
struct Launch;
}
}  // namespace octavo::plan

namespace octavo::gpu {

struct ResultRows : Matrix {
  bool is_aligned;  ///< 16 bytes can be stored at once.

  static ResultRows of(const Matrix& out) { return {out, has_aligned_rows(out, 16)}; }
};

void launch_moe(const MoeProblem& problem, const plan::streamed::Launch& launch,
                const Queue& queue);
void launch_moe(const MoeProblem& problem, const plan::tiled::Launch& launch, const Queue& queue);

}  // namespace octavo::gpu

// Draws whole experts into L2, to keep memory busy while the warps have no loads of their own to
// make. It does not matter which of a product's bytes come early, as long as all blocks gain.
#pragma once

#include <cstddef>

#include "cuda/moe/streamed/params.hpp"
#include "cuda/ptx/prefetch.cuh"

namespace octavo::gpu::streamed {

/// One thread of each block calls this. `expert_at(i)` is -1 if there is no such expert.
__device__ __forceinline__ void prefetch(const Prefetch& plan, auto expert_at) {
  if (plan.share == 0) return;
  const int expert = expert_at(plan.experts.remainder(static_cast<int>(blockIdx.x)));
  const unsigned first = plan.experts.quotient(static_cast<int>(blockIdx.x)) * plan.share;
  if (expert < 0 || first >= plan.bytes) return;
  ptx::prefetch_bytes(plan.codes.row(expert, 0) + first, min(plan.share, plan.bytes - first));
}

}  // namespace octavo::gpu::streamed

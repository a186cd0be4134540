// What the host hands to the streamed MoE kernel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/moe/launchers.hpp"
#include "cuda/runtime/launch.hpp"
#include "format/records.hpp"
#include "numeric/integer.hpp"
#include "plan/gpu.hpp"
#include "plan/moe/streamed.hpp"

namespace octavo::gpu::streamed {

// The planner's terms are the kernel's own.
using namespace plan::streamed;  // NOLINT(google-build-using-namespace)
using plan::kBankBytes;
using plan::kWarpSize;

/// A stack of matrices. Strides count bytes, and are narrow so that an item's addresses are cheap.
struct Strided {
  const std::byte* data;
  std::int64_t expert_stride;
  unsigned row_stride;

  __device__ const std::byte* row(unsigned expert, unsigned row) const {
    return data + expert * static_cast<std::uint64_t>(expert_stride) +
           std::uint64_t{row} * row_stride;
  }
};

struct Product : Pass {
  Strided tokens;
  Strided codes;
  Strided scales;
  ConstMatrix bias;
  ResultRows out;
  bool is_down;
  unsigned cols;
  Divisor steps;
  int strips;      ///< Across `out`.
  int log_halves;  ///< 1 if each takes a strip of the gate and one of up.
  records::Layout records;
  Divisor block_rows;
  Divisor block_cols;
  unsigned scale_col_stride;
};

/// Blocks take turns at the first few experts, and each draws a share of one.
struct Prefetch {
  Strided codes;
  Divisor experts;
  unsigned bytes;  ///< Of each.
  unsigned share;  ///< 0 for no prefetch.
};

struct Params {
  Product own;
  Prefetch gate_up;
  Prefetch down;
  Choices choices;
  Divisor top_k;
  GateFunction gate;
  Divisor group_rows;
  Divisor blocks;
  Divisor warps;
  Divisor tokens;
  bool quantizes;
};

}  // namespace octavo::gpu::streamed

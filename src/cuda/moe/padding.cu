// Prepares one of DeepGEMM's contiguous layouts, with a warp to each row and a thread to each span.
#include <algorithm>
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/warp.cuh"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kRunBytes = sizeof(uint4);

struct Params {
  PaddingStep step;
  int runs;  ///< At the start of each row.
};

__global__ void __launch_bounds__(kThreads) prepare_padding(const __grid_constant__ Params params) {
  const PaddingStep& step = params.step;
  const Matrix& out = step.cleared;
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  const std::int64_t thread = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (thread < step.spans.cols) step.write_span(static_cast<int>(thread));
  const std::int64_t row = thread / WarpLanes::kCount;
  if (row >= out.rows || !step.is_padding(static_cast<int>(row))) return;
  auto* const runs = static_cast<uint4*>(address_of(out, row, 0));
  for (int i = WarpLanes::index(); i < params.runs; i += WarpLanes::kCount) runs[i] = {};
  const std::int64_t rest = std::int64_t{params.runs} * (kRunBytes / size_of(out.dtype));
  for (std::int64_t col = rest + WarpLanes::index(); col < out.cols; col += WarpLanes::kCount) {
    store_float(out, row, col, 0);
  }
}

}  // namespace

void run(const PaddingStep& step, const Context& context) {
  const Matrix& out = step.cleared;
  const std::int64_t bytes = has_aligned_rows(out, kRunBytes) ? out.cols * size_of(out.dtype) : 0;
  const std::int64_t threads = std::max(out.rows * WarpLanes::kCount, step.spans.cols);
  launch<prepare_padding>(
      Params{step, static_cast<int>(bytes / kRunBytes)},
      {.blocks = static_cast<int>(ceil_div(threads, kThreads)), .threads = kThreads},
      DeviceScope(context.device_index), context.stream);
}

}  // namespace octavo::gpu

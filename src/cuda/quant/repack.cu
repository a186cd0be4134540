// Repacks 4-bit weights, with a thread for each item of a pass.
#include <algorithm>
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"
#include "format/repack.hpp"

namespace octavo::gpu {
namespace {

constexpr int kThreads = 128;

template <class Pass>
__global__ void __launch_bounds__(kThreads) repack_items(const __grid_constant__ Pass pass) {
  ptx::wait_for_prior_grid();
  for (std::int64_t item = std::int64_t{blockIdx.x} * kThreads + threadIdx.x; item < pass.items();
       item += std::int64_t{gridDim.x} * kThreads) {
    pass(item);
  }
}

template <class Pass>
void launch_pass(const Pass& pass, const Context& context) {
  const std::int64_t blocks = std::min(ceil_div(pass.items(), kThreads), kMaxExtent);
  launch<repack_items<Pass>>(pass, {.blocks = static_cast<int>(blocks), .threads = kThreads},
                             DeviceScope(context.device_index), context.stream);
}

}  // namespace

void run(const records::ChooseChannelScales& pass, const Context& context) {
  launch_pass(pass, context);
}
void run(const records::FillRecords& pass, const Context& context) { launch_pass(pass, context); }
void run(const records::EmptyRecords& pass, const Context& context) { launch_pass(pass, context); }

}  // namespace octavo::gpu

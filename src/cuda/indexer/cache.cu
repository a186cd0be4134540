// Keys on their way into the indexer's pages, and out of them.
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/warp.cuh"
#include "numeric/scale.hpp"

namespace octavo::gpu {
namespace {

using namespace indexer;

constexpr int kThreads = 256;
constexpr int kStoringLanes = WarpLanes::kCount;
constexpr int kGatheringLanes = kMostWidth / kCodeAlignment;

/// For a key to each `kLanes` threads.
template <int kLanes>
__device__ __forceinline__ std::int64_t own_row() {
  return std::int64_t{blockIdx.x} * (kThreads / kLanes) + threadIdx.x / kLanes;
}

template <int kLanes>
LaunchShape shape_for(std::int64_t rows) {
  return {.blocks = ceil_div(static_cast<int>(rows), kThreads / kLanes), .threads = kThreads};
}

__global__ void __launch_bounds__(kThreads) store_keys(const __grid_constant__ StoreStep step) {
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  const std::int64_t row = own_row<kStoringLanes>();
  if (row >= step.keys.rows) return;
  const std::int64_t index = load_index(step.slots, 0, row);
  const int col = 4 * WarpLanes::index();
  const bool exists = col < step.pages.width();
  float values[4] = {};
  float amax = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (exists) values[i] = load_float(step.keys, row, col + i);
    amax = max_magnitude(amax, values[i]);
  }
  const float scale =
      block_scale(from_bits(__reduce_max_sync(kAllLanes, to_bits(amax))), step.options);
  if (!exists || index < 0 || index >= step.pages.slots()) return;
  const Slot slot = step.pages.slot_at(index);
  *reinterpret_cast<Pack<std::uint16_t, 2>*>(step.pages.codes_at(slot) + col) = {
      {encode_fp8_pair(values[0] / scale, values[1] / scale),
       encode_fp8_pair(values[2] / scale, values[3] / scale)}};
  if (col == 0) *step.pages.scale_at(slot) = scale;
}

__global__ void __launch_bounds__(kThreads) gather_keys(const __grid_constant__ GatherStep step) {
  using Run = Pack<std::uint8_t, kCodeAlignment>;
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  const std::int64_t row = own_row<kGatheringLanes>();
  const auto col = static_cast<int>(threadIdx.x % kGatheringLanes * sizeof(Run));
  if (row >= step.codes.rows || col >= step.keys.width()) return;
  const Slot slot = step.source_of(static_cast<int>(row));
  if (slot.page < 0) return;
  *reinterpret_cast<Run*>(element<std::uint8_t>(step.codes, row, col)) =
      *reinterpret_cast<const Run*>(step.keys.codes_at(slot) + col);
  if (col == 0) *element<float>(step.scales, row, 0) = *step.keys.scale_at(slot);
}

}  // namespace

void run(const StoreStep& step, const Context& context) {
  launch<store_keys>(step, shape_for<kStoringLanes>(step.keys.rows),
                     DeviceScope(context.device_index), context.stream);
}

void run(const GatherStep& step, const Context& context) {
  launch<gather_keys>(step, shape_for<kGatheringLanes>(step.codes.rows),
                      DeviceScope(context.device_index), context.stream);
}

}  // namespace octavo::gpu

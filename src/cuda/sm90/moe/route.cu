// Lists the choices by expert, cuts them into groups, and clears the tiled kernel's counters.
//
// Every block counts all the choices for itself, which costs less than a launch to share the
// counts. The order of an expert's rows may vary, but no result depends on it.
#include <cstdint>
#include <cub/block/block_scan.cuh>

#include "cuda/element.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/moe/params.hpp"

namespace octavo::gpu::tiled {
namespace {

constexpr int kRouteThreads = 1024;

__device__ __forceinline__ int expert_of(const RouteParams& params, int choice) {
  return params.choices.expert_of(params.top_k.quotient(choice), params.top_k.remainder(choice));
}

__device__ __forceinline__ void count(const RouteParams& params, int first, int end, int* counts) {
  constexpr int kInFlight = 8;
  for (first += static_cast<int>(threadIdx.x); first < end; first += kInFlight * kRouteThreads) {
    int experts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      experts[i] = expert_of(params, min(first + i * kRouteThreads, end - 1));
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kRouteThreads < end && experts[i] >= 0) atomicAdd(&counts[experts[i]], 1);
    }
  }
}

/// An expert's groups are about equal, as each decodes the weights whatever its width.
__device__ __forceinline__ void list_groups(const RouteParams& params, int expert,
                                            const Counts& before, const Counts& own) {
  const int each = round_up(ceil_div(own.rows, own.groups), kTokenStep);
  for (int i = 0; i < own.groups; ++i) {
    params.workspace.groups[before.groups + i] = {expert, before.rows + i * each,
                                                  min(each, own.rows - i * each), own.groups - 1};
  }
}

/// Turns each expert's count into its first row. Block 0 lists the groups.
__device__ __forceinline__ void find_starts(const RouteParams& params, int* counts) {
  using Scan = cub::BlockScan<Counts, kRouteThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  Counts total{};
  for (int first = 0; first < params.choices.experts; first += kRouteThreads) {
    const int expert = first + static_cast<int>(threadIdx.x);
    const int rows = expert < params.choices.experts ? counts[expert] : 0;
    const Counts own{rows, ceil_div(rows, params.group_rows)};
    Counts before{};
    Counts added{};
    Scan(storage).ExclusiveScan(own, before, total, cuda::std::plus(), added);
    total = total + added;
    if (rows > 0) counts[expert] = before.rows;
    if (rows > 0 && blockIdx.x == 0) list_groups(params, expert, before, own);
    __syncthreads();  // Publishes the starts, and frees the storage.
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *params.workspace.totals = total;
}

__global__ void __launch_bounds__(kRouteThreads, 1)
    route_moe(const __grid_constant__ RouteParams params) {
  extern __shared__ int counts[];
  const Choices& choices = params.choices;
  const int all = static_cast<int>(choices.ids.rows) * params.top_k.value();
  const int first = static_cast<int>(blockIdx.x) * kRouteThreads;
  const int choice = first + static_cast<int>(threadIdx.x);
  for (int i = static_cast<int>(threadIdx.x); i < choices.experts; i += kRouteThreads)
    counts[i] = 0;
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  for (int i = choice; i < params.counters; i += static_cast<int>(gridDim.x) * kRouteThreads) {
    params.workspace.counters[i] = 0;
  }
  const int token = params.top_k.quotient(min(choice, all - 1));
  const int expert = choice < all ? expert_of(params, choice) : -1;
  const float weight = load_float(choices.weights, token, params.top_k.remainder(choice));
  if (choice < all) params.workspace.is_local[choice] = expert >= 0;

  // Each barrier keeps this block's choices between those of earlier and of later blocks.
  __syncthreads();
  count(params, 0, first, counts);
  __syncthreads();
  const int rank = expert >= 0 ? atomicAdd(&counts[expert], 1) : 0;
  __syncthreads();
  count(params, first + kRouteThreads, all, counts);
  __syncthreads();
  find_starts(params, counts);
  if (expert < 0) return;
  params.workspace.rows[counts[expert] + rank] = {{token, choices.input_factor(weight)},
                                                  {choice, choices.output_factor(weight)}};
}

}  // namespace

void route(const RouteParams& params, const Queue& queue) {
  const int choices = static_cast<int>(params.choices.ids.rows) * params.top_k.value();
  const LaunchShape shape{.blocks = ceil_div(choices, kRouteThreads),
                          .threads = kRouteThreads,
                          .shared_bytes = params.choices.experts * static_cast<int>(sizeof(int))};
  launch<route_moe>(params, shape, queue.device, queue.stream);
}

}  // namespace octavo::gpu::tiled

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

/// Counts the choices of one rank, for every `block_tokens`th token of a range. Those of no local
/// expert go before the first count.
__device__ __forceinline__ void count(const RouteParams& params, int first, int end, int rank,
                                      int* counts) {
  constexpr int kInFlight = 8;
  const int step = params.block_tokens;
  const auto count_as = [&]<class Id>(Id) {
    const ConstMatrix& ids = params.choices.ids;
    const Id* next = element<Id>(ids, first, rank);
#pragma unroll 1
    for (int left = end - first; left > 0; left -= kInFlight * step) {
      Id loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i, next += step * ids.row_stride) {
        loaded[i] = i * step < left ? *next : 0;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int expert = params.choices.local_expert(loaded[i]);
        atomicAdd(counts + (i * step < left ? expert : -1), 1);
      }
    }
  };
  params.choices.ids.dtype == DType::int64 ? count_as(std::int64_t{}) : count_as(std::int32_t{});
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

/// A block has whole tokens, and each of its threads one of their choices.
__global__ void __launch_bounds__(kRouteThreads, 1)
    route_moe(const __grid_constant__ RouteParams params) {
  extern __shared__ int bins[];
  int* const counts = bins + 1;
  const Choices& choices = params.choices;
  const int thread = static_cast<int>(threadIdx.x);
  const int member = params.top_k.quotient(thread);
  const int rank = params.top_k.remainder(thread);
  const int token = static_cast<int>(blockIdx.x) * params.block_tokens + member;
  const int tokens = member < params.block_tokens ? static_cast<int>(choices.ids.rows) : 0;
  const int choice = token * params.top_k.value() + rank;
  for (int i = thread; i < choices.experts; i += kRouteThreads) counts[i] = 0;
  ptx::warm_parameters(params);
  // The layer's own quantiser has waited for all that this needs, so the two can run side by side.
  if (!params.follows_quantizer) ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  for (int i = static_cast<int>(blockIdx.x) * kRouteThreads + thread; i < params.counters;
       i += static_cast<int>(gridDim.x) * kRouteThreads) {
    params.workspace.counters[i] = 0;
  }
  const float weight = token < tokens ? load_float(choices.weights, token, rank) : 0;
  const int expert = token < tokens ? choices.expert_of(token, rank) : -1;
  if (token < tokens) params.workspace.is_local[choice] = expert >= 0;

  // Each barrier keeps this block's choices between those of earlier and of later blocks.
  __syncthreads();
  count(params, member, min(token, tokens), rank, counts);
  __syncthreads();
  const int place = expert >= 0 ? atomicAdd(&counts[expert], 1) : 0;
  __syncthreads();
  count(params, token + params.block_tokens, tokens, rank, counts);
  __syncthreads();
  find_starts(params, counts);
  if (expert >= 0) {
    params.workspace.rows[counts[expert] + place] = {{token, choices.input_factor(weight)},
                                                     {choice, choices.output_factor(weight)}};
  }
  ptx::wait_for_prior_grid();  // The next launch waits only for this one.
}

}  // namespace

void route(const RouteParams& params, const Queue& queue) {
  const LaunchShape shape{
      .blocks = ceil_div(static_cast<int>(params.choices.ids.rows), params.block_tokens),
      .threads = kRouteThreads,
      .shared_bytes = (1 + params.choices.experts) * static_cast<int>(sizeof(int))};
  launch<route_moe>(params, shape, queue.device, queue.stream);
}

}  // namespace octavo::gpu::tiled

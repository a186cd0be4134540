// The dense kernel. With many tokens it has one block an SM, each working through its share of the
// tiles. With fewer, a cluster shares each tile's K range, so that every SM has something to read.
//
// Its warps have five roles:
//
//   operand loader: one thread, which brings tokens and weights into the stages by TMA
//   scale warp:     brings the scales that change along K into the slots
//   factor warp:    brings each tile's factors; where K is split, the scale warp does, afterwards
//   consumers:      warpgroups that multiply, and stage the results
//   store warp:     one thread, which sends those on while the next tile is multiplied
//
// A `Product` is what differs between formats: a `ScaleLoader`, and `multiply`.
#pragma once

#include <cstdint>

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/epilogue/cluster_sums.cuh"
#include "cuda/sm90/epilogue/factors.cuh"
#include "cuda/sm90/epilogue/slice_sums.cuh"
#include "cuda/sm90/epilogue/store_warp.cuh"
#include "cuda/sm90/epilogue/swapped_boxes.cuh"
#include "cuda/sm90/epilogue/unswapped.cuh"
#include "cuda/sm90/load/factors.cuh"
#include "cuda/sm90/load/operands.cuh"

namespace octavo::gpu::sm90 {

template <class T, class Product>
class DenseKernel {
 public:
  __device__ explicit DenseKernel(const DenseParams& params) : params_(params) {}

  __device__ __forceinline__ void run() const {
    prepare();
    if (thread_.warp < T::kConsumerWarps) {
      if constexpr (T::kTradesRegisters) ptx::grow_registers<T::kTradedRegisters>();
      consume();
    } else {
      if constexpr (T::kTradesRegisters) ptx::shrink_registers<T::kLoaderRegisters>();
      const int role = thread_.warp - T::kConsumerWarps;
      if (role == 0) {
        if (ptx::elect_one()) load_operands();
      } else if (role == 1) {
        load_scales();
        if constexpr (T::kSplits) load_factors();
      } else if constexpr (!T::kSplits) {
        if (role == 3) {
          load_factors();
        } else if constexpr (T::kHasStoreWarp) {
          if (ptx::elect_one()) send_results();
        }
      }
    }
  }

 private:
  using ScaleLoader = Product::ScaleLoader;

  __device__ __forceinline__ const auto& schedule() const {
    if constexpr (T::kSplits) {
      return params_.split_k;
    } else {
      return params_.persistent;
    }
  }

  __device__ __forceinline__ plan::Tile first_tile() const {
    return schedule().first_tile(static_cast<int>(blockIdx.x));
  }

  __device__ __forceinline__ void for_each_tile(auto visit) const {
    schedule().for_each_tile(static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x), visit);
  }

  __device__ __forceinline__ void prepare() const {
    const Ring& ring = params_.ring;
    Pipeline<T>(ring, thread_).template init<ScaleLoader>(ring, thread_);
    if (threadIdx.x == T::kThreads - 1) {
      Handover::of_factors(ring, thread_).init(kWarpSize, T::kConsumerThreads);
#pragma unroll
      for (int i = 0; i < (T::kHasStoreWarp ? T::kConsumers : 0); ++i) {
        Handover::of_staging(ring, thread_, i).init(kWarpgroupSize, 1);
      }
    }
    if constexpr (T::kSplits) {
      if (threadIdx.x == 0) ClusterSums<T>(params_, thread_).init_barrier();
    }
    ptx::publish_barriers((T::kSplits ? params_.split_k.split().value() : ring.sharers) > 1);
  }

  __device__ __forceinline__ void load_operands() const {
    OperandLoader<T> loader(params_, thread_);
    loader.start(first_tile());
    for_each_tile([&](const plan::Tile& tile) { loader.load(tile); });
    loader.finish();
  }

  __device__ __forceinline__ void load_scales() const {
    if constexpr (T::kSplits) FactorLoader<T>(params_, thread_).prefetch(first_tile());
    if (!params_.ring.streams_scales) return;
    ScaleLoader loader(params_, thread_);
    loader.start(first_tile());
    for_each_tile([&](const plan::Tile& tile) { loader.load(tile); });
  }

  __device__ __forceinline__ void load_factors() const {
    if (!params_.factors.any) return;
    FactorLoader<T> loader(params_, thread_);
    for_each_tile([&](const plan::Tile& tile) { loader.load(tile); });
  }

  __device__ __forceinline__ void send_results() const {
    StoreWarp<T> store_warp(params_, thread_);
    for_each_tile([&](const plan::Tile& tile) { store_warp.send(tile); });
  }

  __device__ __forceinline__ void consume() const {
    constexpr bool kStoresByTma = !(T::kSplits && T::kSwapped);
    Pipeline<T> pipeline(params_.ring, thread_);
    if (kStoresByTma && params_.output.aligned_octets && threadIdx.x == 0) {
      ptx::prefetch_map(&params_.output.boxes);
    }
    ptx::wait_for_prior_grid();
    std::uint32_t round = 0;
    for_each_tile([&](const plan::Tile& tile) {
      Sums<T> sums;
      Product::multiply(params_, pipeline, tile, thread_, sums);
      Subtiles owned;
      if constexpr (T::kSplits) {
        if constexpr (T::kSlices > 1) owned = add_up_slices<T>(params_.ring, thread_, sums[0]);
        owned = ClusterSums<T>(params_, thread_).add_up(sums[0], owned);
        // Unswapped staging overwrites the ring.
        if constexpr (!T::kSwapped) ptx::wait_for_group<T::kConsumerThreads, 1>(0);
        if (owned.bits == 0) return;
      }
      Finisher<T>(params_, thread_).template finish<T>(round, sums, owned, [&](auto& results) {
        store(round, tile, results, owned);
      });
      ++round;
      __syncwarp();  // Or ptxas takes the ring out of uniform registers.
    });
    if constexpr (kStoresByTma) Staging<T>::reclaim();
  }

  __device__ __forceinline__ void store(std::uint32_t round, const plan::Tile& tile,
                                        const Results<T>& results, Subtiles owned) const {
    if constexpr (T::kHasStoreWarp) {
      const Handover handover = Handover::of_staging(params_.ring, thread_, thread_.warpgroup());
      const bool stays = is_for_store_warp(params_, tile);
      if (params_.pause_ns > 0) handover.wait_until_empty(round);
      UnswappedEpilogue<T>(params_, thread_).store(tile, results, owned, stays);
      if (stays) handover.fill();
    } else if constexpr (!T::kSwapped) {
      UnswappedEpilogue<T>(params_, thread_).store(tile, results, owned);
    } else if constexpr (T::kSplits) {
      SwappedEpilogue<T>(params_, thread_).store(tile, results, owned);
    } else {
      SwappedBoxEpilogue<T>(params_, thread_).store(tile, results);
    }
  }

  const DenseParams& params_;
  Thread thread_;
};

template <class T, template <class> class Product>
__global__ void __launch_bounds__(T::kThreads, T::kMaxResident)
    dense_matmul(const __grid_constant__ DenseParams params) {
  DenseKernel<T, Product<T>>(params).run();
}

template <Format kWeights, DType kTokens, template <class> class Product>
void launch_dense(int kernel, const DenseParams& params, const LaunchShape& shape,
                  const Queue& queue) {
  with_tiling<kWeights, kTokens, false>(kernel, [&]<class T>(T) {
    launch<dense_matmul<T, Product>>(params, shape, queue.device, queue.stream);
  });
}

}  // namespace octavo::gpu::sm90

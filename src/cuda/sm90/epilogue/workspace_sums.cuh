// Sums the parts of a tile whose K range was split among clusters.
//
// Every warp leaves its sums in the workspace. The last to arrive among the warps that hold the
// same results adds them all in the order of K, so nobody waits and results repeat bit for bit.
#pragma once

#include "cuda/sm90/pipeline/counter.cuh"
#include "cuda/sm90/pipeline/scheduler.cuh"

namespace octavo::gpu::sm90 {

/// `Stage` is the kernel's largest tile.
template <class Stage>
class WorkspaceSums {
 public:
  __device__ WorkspaceSums(const GroupedParams& params, int split, const Thread& thread)
      : params_(params), thread_(thread), split_(split) {}

  /// Once, and early, so that it hides behind the first loads.
  __device__ void open() const {
    if (thread_.lane == 0) counter().open();
    __syncwarp();
  }

  /// True in the warp that then holds the totals.
  template <class T>
  __device__ bool add_up(Sums<T>& sums) const {
    for_each_quad<T>(sums, static_cast<int>(blockIdx.x), [](float* own, float4* stored) {
      __stcg(stored, float4{own[0], own[1], own[2], own[3]});
    });
    __threadfence();  // The sums are visible before the count that announces them,
    __syncwarp();
    const int earlier = WarpLanes::from(0, thread_.lane == 0 ? counter().count(split_) : 0);
    if (earlier < split_ - 1) return false;
    __threadfence();  // and the others' are read only after it.

    for_each_quad<T>(sums, 0, [](float* own, float4*) { own[0] = own[1] = own[2] = own[3] = 0; });
    constexpr int kPartsInFlight = ceil_div(8, T::kFragments);
#pragma unroll kPartsInFlight
    for (int part = 0; part < split_; ++part) {
      for_each_quad<T>(sums, first_block() + part * params_.ring.sharers,
                       [](float* own, float4* stored) {
                         const float4 quad = __ldcg(stored);
                         own[0] += quad.x;
                         own[1] += quad.y;
                         own[2] += quad.z;
                         own[3] += quad.w;
                       });
    }
    return true;
  }

 private:
  /// The block that has the first part of this block's tile.
  __device__ int first_block() const {
    const int block = static_cast<int>(blockIdx.x);
    return block - (block >> (params_.ring.sharers - 1)) % split_ * params_.ring.sharers;
  }

  __device__ Counter counter() const {
    return {params_.counters, 1 + first_block() * Stage::kConsumerWarps + thread_.warp};
  }

  /// Calls `visit` with each four of this thread's sums, and their place in `block`'s area.
  template <class T, class Visit>
  __device__ void for_each_quad(Sums<T>& sums, int block, Visit visit) const {
    constexpr int kThreads = Stage::kConsumerThreads;
    float4* stored =
        reinterpret_cast<float4*>(params_.split_sums + block * Stage::kTokens * Stage::kChannels) +
        threadIdx.x;
#pragma unroll
    for (int i = 0; i < T::kMmaTiles * T::kFragments; ++i) {
      visit(&sums[i / T::kFragments][i % T::kFragments * 4], stored + i * kThreads);
    }
  }

  const GroupedParams& params_;
  const Thread& thread_;
  int split_;
};

}  // namespace octavo::gpu::sm90

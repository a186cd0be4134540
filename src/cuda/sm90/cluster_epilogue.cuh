// The split-K kernel's epilogue. The tile's fragments are dealt out among the cluster's blocks.
// Every block sends its part of each fragment to the owner, who adds the parts in rank order, so
// results repeat bit for bit and no global workspace is needed.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/sm90/output.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class ClusterEpilogue {
  static_assert(T::kSwapped && T::kSlabs == 1);

 public:
  __device__ ClusterEpilogue(const SplitKParams& params, const plan::Tile& tile, const Seat& seat)
      : params_(params),
        tile_(tile),
        seat_(seat),
        split_(params.schedule.split()),
        rank_(split_.remainder(static_cast<int>(blockIdx.x))),
        arrived_(Pipeline<T>(params.inputs.ring, seat).spare_barrier()) {}

  /// One thread calls this, before `ptx::publish_barriers`.
  __device__ void init_barrier() const {
    if (split_.value() == 1) return;
    ptx::init(arrived_, 1);
    ptx::arrive_expecting(arrived_, owned() * split_.value() * plan::kFragmentBytes);
  }

  __device__ void store(const Sums<T>& sums) const {
    if (split_.value() == 1) {
      for_each_fragment(sums, [&](int id, float4 values) { store_fragment(id, values); });
      return;
    }
    for_each_fragment(sums, [&](int id, float4 values) {
      ptx::send(inbox(split_.quotient(id), rank_), values, arrived_, split_.remainder(id));
    });
    // This wait also keeps the block alive for as long as its peers write to it.
    ptx::wait(arrived_, 0, cuda::ptx::scope_cluster);
    for (int slot = seat_.warp; slot < owned(); slot += T::kConsumerWarps) {
      float4 total = *inbox(slot, 0);
      for (int sender = 1; sender < split_.value(); ++sender) {
        const float4 part = *inbox(slot, sender);
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
      }
      store_fragment(slot * split_.value() + rank_, total);
    }
  }

 private:
  /// Fragment ids run down the channels and then along the tokens; rank `id % split` owns one.
  __device__ int owned() const {
    return split_.quotient(T::kConsumerWarps * T::kFragments - rank_ + split_.value() - 1);
  }

  template <class Visit>
  __device__ void for_each_fragment(const Sums<T>& sums, Visit visit) const {
#pragma unroll
    for (int i = 0; i < T::kFragments; ++i) {
      const float* values = &sums[0][4 * i];
      visit(i * T::kConsumerWarps + seat_.warp, {values[0], values[1], values[2], values[3]});
    }
  }

  /// It lies apart from the stages, as a peer may finish while this block still multiplies.
  __device__ float4* inbox(int slot, int sender) const {
    return reinterpret_cast<float4*>(seat_.shared_at(params_.inputs.ring.layout.inbox_offset)) +
           (slot * split_.value() + sender) * kWarpSize + seat_.lane;
  }

  __device__ void store_fragment(int id, float4 values) const {
    store_swapped(params_.output, tile_, seat_, id / T::kConsumerWarps * kFragmentCols,
                  id % T::kConsumerWarps * kWarpRows, values);
  }

  const SplitKParams& params_;
  const plan::Tile& tile_;
  const Seat& seat_;
  const Divisor& split_;
  int rank_;
  ptx::Barrier* arrived_;
};

}  // namespace octavo::gpu::sm90

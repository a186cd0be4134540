// Adds up the sums of a cluster that shares a tile's K range. All the warps' subtiles are dealt out
// among the blocks, and the same warp of a subtile's owner gets every block's sums for it. It adds
// them to its own in rank order, so results repeat.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/sm90/pipeline/pipeline.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class ClusterSums {
 public:
  __device__ ClusterSums(const DenseParams& params, const Thread& thread)
      : split_(params.split_k.split()),
        thread_(thread),
        rank_(split_.remainder(static_cast<int>(blockIdx.x))),
        inbox_offset_(params.ring.layout.inbox_offset),
        arrived_(Pipeline<T>(params.ring, thread).spare_barrier()) {}

  /// One thread calls this, before `ptx::publish_barriers`.
  __device__ void init_barrier() const {
    if (others() == 0) return;
    const int owned = split_.quotient(T::kSliceWarps * T::kSubtiles - rank_ + others());
    ptx::init(arrived_, 1);
    ptx::arrive_expecting(arrived_, owned * others() * kFragments * kFragmentBytes);
  }

  /// Returns those of the `held` subtiles for which this warp then has the cluster's totals.
  template <class Sum>
  __device__ Subtiles add_up(Sum (&sums)[T::kCols / 2], Subtiles held) const {
    if (others() == 0) return held;
    const Subtiles owned = send(sums, held);
    if (owned.bits == 0) return owned;
    // This wait also keeps the block alive for as long as its peers write to it.
    ptx::wait(arrived_, 0, cuda::ptx::scope_cluster);
#pragma unroll
    for (int subtile = 0; subtile < T::kSubtiles; ++subtile) {
      if (owned.has(subtile)) receive(subtile, sums + 4 * kFragments * subtile);
    }
    return owned;
  }

 private:
  static constexpr int kFragments = T::kFragments / T::kSubtiles;  // In a subtile.

  __device__ int others() const { return split_.value() - 1; }
  __device__ int number_of(int subtile) const {
    return (thread_.warp - thread_.slice<T>() * T::kSliceWarps) * T::kSubtiles + subtile;
  }

  /// Returns the subtiles that stay here.
  template <class Sum>
  __device__ Subtiles send(const Sum* sums, Subtiles held) const {
    Subtiles owned{0};
#pragma unroll
    for (int subtile = 0; subtile < T::kSubtiles; ++subtile) {
      if (!held.has(subtile)) continue;
      const int owner = split_.remainder(number_of(subtile));
      if (owner == rank_) {
        owned.bits |= 1U << subtile;
        continue;
      }
      float4* place = inbox(subtile, rank_ < owner ? rank_ : rank_ - 1);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const Sum* four = sums + 4 * (kFragments * subtile + i);
        const Pack<Sum, 4> quad{{four[0], four[1], four[2], four[3]}};
        ptx::send(place + i * kWarpSize, bit_cast<float4>(quad), arrived_, owner);
      }
    }
    return owned;
  }

  template <class Sum>
  __device__ void receive(int subtile, Sum* sums) const {
    const float4* place = inbox(subtile, 0);
#pragma unroll 1
    for (int sender = 0; sender < others(); ++sender) {
#pragma unroll
      for (int i = 0; i < kFragments; ++i, place += kWarpSize) {
        const auto quad = bit_cast<Pack<Sum, 4>>(float4{*place});
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[4 * i + j] += quad.values[j];
      }
    }
  }

  /// It lies apart from the stages, as a peer may finish while this block still multiplies.
  __device__ float4* inbox(int subtile, int sender) const {
    return thread_.shared_at<float4>(inbox_offset_) +
           (split_.quotient(number_of(subtile)) * others() + sender) * kFragments * kWarpSize +
           thread_.lane;
  }

  const Divisor& split_;
  const Thread& thread_;
  int rank_;
  int inbox_offset_;
  ptx::Barrier* arrived_;
};

}  // namespace octavo::gpu::sm90

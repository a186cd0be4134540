// Adds up the sums of a cluster that shares a tile's K range. Warp `w` of block `w % split` gets
// those of every block's warp `w`. They are integers, so the order does not matter.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/sm90/w4a8/mainloop.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class ClusterSums {
 public:
  __device__ ClusterSums(const Divisor& split, const Ring& ring, const Seat& seat)
      : split_(split),
        seat_(seat),
        rank_(split.remainder(static_cast<int>(blockIdx.x))),
        inbox_offset_(ring.layout.epilogue_offset + T::kConsumerWarps * T::kPanelBytes),
        arrived_(Pipeline<T>(ring, seat).spare_barrier()) {}

  /// One thread calls this, before `ptx::publish_barriers`.
  __device__ void init_barrier() const {
    if (others() == 0) return;
    const int owned = split_.quotient(T::kConsumerWarps - rank_ + others());
    ptx::init(arrived_, 1);
    ptx::arrive_expecting(arrived_, owned * others() * T::kFragments * plan::kFragmentBytes);
  }

  /// True in the warps that then hold totals.
  __device__ bool add_up(IntSums<T>& sums) const {
    if (others() == 0) return true;
    const int owner = split_.remainder(seat_.warp);
    if (owner != rank_) {
      float4* place = inbox(rank_ < owner ? rank_ : rank_ - 1);
#pragma unroll
      for (int i = 0; i < T::kFragments; ++i) {
        const int4 quad{sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
        ptx::send(place + i * kWarpSize, bit_cast<float4>(quad), arrived_, owner);
      }
      return false;
    }
    // This wait also keeps the block alive for as long as its peers write to it.
    ptx::wait(arrived_, 0, cuda::ptx::scope_cluster);
#pragma unroll 1
    for (int sender = 0; sender < others(); ++sender) {
#pragma unroll
      for (int i = 0; i < T::kFragments; ++i) {
        const auto quad = bit_cast<Pack<int, 4>>(float4{inbox(sender)[i * kWarpSize]});
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[4 * i + j] += quad.values[j];
      }
    }
    return true;
  }

 private:
  __device__ int others() const { return split_.value() - 1; }

  /// It lies apart from the stages, as a peer may finish while this block still multiplies.
  __device__ float4* inbox(int sender) const {
    return reinterpret_cast<float4*>(seat_.shared_at(inbox_offset_)) +
           (split_.quotient(seat_.warp) * others() + sender) * T::kFragments * kWarpSize +
           seat_.lane;
  }

  const Divisor& split_;
  const Seat& seat_;
  int rank_;
  int inbox_offset_;
  ptx::Barrier* arrived_;
};

}  // namespace octavo::gpu::sm90

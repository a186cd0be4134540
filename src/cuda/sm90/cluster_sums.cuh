// Adds up the sums of a cluster that shares a tile's K range. All the warps' turns are dealt out
// among the blocks, and the same warp of a turn's owner gets every block's sums for it. It adds
// them to its own in rank order, so results repeat.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/sm90/pipeline.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class ClusterSums {
 public:
  __device__ ClusterSums(const Divisor& split, const Ring& ring, const Seat& seat)
      : split_(split),
        seat_(seat),
        rank_(split.remainder(static_cast<int>(blockIdx.x))),
        inbox_offset_(ring.layout.inbox_offset),
        arrived_(Pipeline<T>(ring, seat).spare_barrier()) {}

  /// One thread calls this, before `ptx::publish_barriers`.
  __device__ void init_barrier() const {
    if (others() == 0) return;
    const int owned = split_.quotient(T::kConsumerWarps * T::kTurns - rank_ + others());
    ptx::init(arrived_, 1);
    ptx::arrive_expecting(arrived_, owned * others() * kFragments * plan::kFragmentBytes);
  }

  /// Returns the turns for which this warp then holds totals.
  template <class Sum>
  __device__ Turns add_up(Sum (&sums)[T::kCols / 2]) const {
    if (others() == 0) return {};
    const Turns owned = send(sums);
    if (owned.bits == 0) return owned;
    // This wait also keeps the block alive for as long as its peers write to it.
    ptx::wait(arrived_, 0, cuda::ptx::scope_cluster);
#pragma unroll
    for (int turn = 0; turn < T::kTurns; ++turn) {
      if (owned.has(turn)) receive(turn, sums + 4 * kFragments * turn);
    }
    return owned;
  }

 private:
  static constexpr int kFragments = T::kFragments / T::kTurns;  // In a turn.

  __device__ int others() const { return split_.value() - 1; }
  __device__ int number_of(int turn) const { return seat_.warp * T::kTurns + turn; }

  /// Returns the turns that stay here.
  template <class Sum>
  __device__ Turns send(const Sum* sums) const {
    Turns owned{0};
#pragma unroll
    for (int turn = 0; turn < T::kTurns; ++turn) {
      const int owner = split_.remainder(number_of(turn));
      if (owner == rank_) {
        owned.bits |= 1U << turn;
        continue;
      }
      float4* place = inbox(turn, rank_ < owner ? rank_ : rank_ - 1);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const Sum* four = sums + 4 * (kFragments * turn + i);
        const Pack<Sum, 4> quad{{four[0], four[1], four[2], four[3]}};
        ptx::send(place + i * kWarpSize, bit_cast<float4>(quad), arrived_, owner);
      }
    }
    return owned;
  }

  template <class Sum>
  __device__ void receive(int turn, Sum* sums) const {
    const float4* place = inbox(turn, 0);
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
  __device__ float4* inbox(int turn, int sender) const {
    return reinterpret_cast<float4*>(seat_.shared_at(inbox_offset_)) +
           (split_.quotient(number_of(turn)) * others() + sender) * kFragments * kWarpSize +
           seat_.lane;
  }

  const Divisor& split_;
  const Seat& seat_;
  int rank_;
  int inbox_offset_;
  ptx::Barrier* arrived_;
};

}  // namespace octavo::gpu::sm90

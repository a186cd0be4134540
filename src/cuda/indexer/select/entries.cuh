// Merits in memory, which a block takes into its registers a chunk at a time.
#pragma once

#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/warp.cuh"
#include "numeric/integer.hpp"

namespace octavo::gpu::selection {

using Merit = std::uint32_t;
using Quad = Pack<Merit, 4>;

inline constexpr int kThreads = 256;
inline constexpr int kOwn = 32;  ///< A thread's part of a chunk.
inline constexpr int kChunk = kThreads * kOwn;
inline constexpr Merit kPadding = 0;  ///< Lower than any score's, and than any cutoff.

__device__ __forceinline__ int thread() { return static_cast<int>(threadIdx.x); }

/// An entry reaches it with a higher merit, or with this one and an index of at most `last_tie`.
struct Cutoff {
  Merit merit;
  int last_tie = kMaxExtent;
};

/// Bit `i` stands for entry `first + i`. Each thread's follow those of the thread before it.
struct Marks {
  std::uint32_t bits;
  int first;

  __device__ int count() const { return __popc(bits); }

  /// Calls `visit(place, index)` for each marked entry, with places that count on from `place`.
  __device__ void for_each(int place, const auto& visit) const {
    place += count();
    // Downwards, as the highest bit takes one instruction to find and the lowest two.
    for (std::uint32_t left = bits; left != 0;) {
      const int bit = 31 - __clz(static_cast<int>(left));
      left ^= 1U << bit;
      visit(--place, first + bit);
    }
  }
};

/// The whole block makes every call. Entries that fit in one chunk are read only once.
class Entries {
 public:
  /// Those from `first`, which is a multiple of four, up to `end`. The last quad is read whole.
  /// With a `spacing`, they are one quad out of every so many in memory.
  __device__ Entries(const Merit* merits, int first, int end, int spacing = 1)
      : quads_(reinterpret_cast<const Quad*>(merits)), first_(first), end_(end), spacing_(spacing) {
    load(first);
  }

  /// In no order, and with some padding.
  __device__ void for_each_merit(const auto& visit) {
    for (int chunk = first_; chunk < end_; chunk += kChunk) {
      if (chunk != held_) load(chunk);
      if (warp_entries() <= 0) continue;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) visit(merit(i));
    }
  }

  /// Calls `visit(marks)` for each chunk in turn, while the next is on its way.
  __device__ void mark_chunks(const auto& mark, const auto& visit) {
    if (held_ != first_) load(first_);
    for (bool is_last = false; !is_last;) {
      const Marks marks{warp_entries() > 0 ? mark() : 0, first_marked()};
      is_last = end_ - held_ <= kChunk;
      if (!is_last) load(held_ + kChunk);
      visit(marks);
    }
  }

  __device__ std::uint32_t reaching(const Cutoff& cutoff) const {
    const bool has_ties = cutoff.last_tie >= held_;
    const std::uint32_t bits = at_least(cutoff.merit + (has_ties ? 0 : 1));
    if (!has_ties || cutoff.last_tie - held_ >= kChunk) return bits;
    const int early = cutoff.last_tie + 1 - first_marked();
    const std::uint32_t late = early < kOwn ? ~0U << max(early, 0) : 0;
    return (bits & ~late) | at_least(cutoff.merit + 1);
  }

  __device__ std::uint32_t equal_to(Merit wanted) const {
    return marks_where([&](Merit each) { return each == wanted; });
  }

 private:
  // A team of lanes loads neighbouring quads, and so each lane gets one quad of each lane's marks.
  static constexpr int kTeam = kOwn / 4;
  static constexpr int kWarpEntries = WarpLanes::kCount * kOwn;

  __device__ static int member() { return static_cast<int>(threadIdx.x % kTeam); }

  __device__ Merit merit(int i) const { return own_[i / 4].values[i % 4]; }
  __device__ int first_marked() const { return held_ + kOwn * thread(); }

  /// From the start of this warp's part of the chunk.
  __device__ int warp_entries() const {
    return end_ - held_ - static_cast<int>(threadIdx.x / WarpLanes::kCount) * kWarpEntries;
  }

  __device__ void load(int chunk) {
    held_ = chunk;
    const int first = first_marked() - (kOwn - 4) * member();
    const Quad* const quads = quads_ + std::int64_t{first >> 2} * spacing_;
    if (warp_entries() >= kWarpEntries) {
#pragma unroll
      for (int i = 0; i < kTeam; ++i) own_[i] = quads[std::int64_t{i * kTeam} * spacing_];
    } else if (warp_entries() > 0) {
      const int left = end_ - first;
#pragma unroll
      for (int i = 0; i < kTeam; ++i) {
        if (i * kOwn < left) own_[i] = quads[std::int64_t{i * kTeam} * spacing_];
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (i / 4 * kOwn + i % 4 >= left) own_[i / 4].values[i % 4] = kPadding;
      }
    }
    // A line for each thread, two chunks ahead, keeps memory busy while this one is worked on.
    if (const int ahead = first_marked() + 2 * kChunk; ahead < end_) {
      ptx::prefetch_to_l2(quads_ + (ahead >> 2));
    }
  }

  __device__ std::uint32_t at_least(Merit least) const {
    return marks_where([&](Merit each) { return each >= least; });
  }

  __device__ std::uint32_t marks_where(const auto& holds) const {
    std::uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (holds(merit(i))) bits |= 1U << i;
    }
    // The team transposes its square of nibbles.
#pragma unroll
    for (int distance = kTeam / 2; distance > 0; distance /= 2) {
      const std::uint32_t low = ~0U / ((1U << 4 * distance) + 1);
      const std::uint32_t other = __shfl_xor_sync(kAllLanes, bits, distance);
      bits = (member() & distance) == 0 ? (bits & low) | (other & low) << 4 * distance
                                        : (bits & ~low) | (other & ~low) >> 4 * distance;
    }
    return bits;
  }

  const Quad* quads_;
  int first_;
  int end_;
  int spacing_;
  int held_;  ///< Where the chunk in `own_` starts.
  Quad own_[kTeam];
};

}  // namespace octavo::gpu::selection

// Merits in memory, which a block takes into its registers a chunk at a time.
#pragma once

#include <cstdint>

#include "cuda/ptx/math.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/warp.cuh"
#include "numeric/integer.hpp"

namespace octavo::gpu::selection {

using Merit = std::uint32_t;
using Quad = Pack<Merit, 4>;

inline constexpr Merit kPadding = 0;  ///< Lower than any score's, and than any cutoff.

/// Each thread holds `kOwn` merits, and all of them together are a *chunk*.
template <int kBlockThreads, int kOwnMerits, int kMostRegisters, bool kLongRows = true>
struct BlockShape {
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kOwn = kOwnMerits;
  static constexpr int kChunk = kThreads * kOwn;
  static constexpr int kRegisters = kMostRegisters;
  static constexpr bool kTakesLongRows = kLongRows;  ///< Of more than a chunk.
};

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

  /// Of the `nth` marked entry, counting from 1.
  __device__ int index_of(int nth) const {
    int bit = 0;
#pragma unroll
    for (int step = 16; step > 0; step /= 2) {
      if (__popc(bits & ((1U << (bit + step)) - 1)) < nth) bit += step;
    }
    return first + bit;
  }

  /// Calls `visit(place, index)` for each marked entry, with places that count on from `place`.
  __device__ void for_each(int place, const auto& visit) const {
#pragma unroll 1
    for (std::uint32_t left = bits; left != 0; left &= left - 1) {
      visit(place++, first + __ffs(static_cast<int>(left)) - 1);
    }
  }

  /// Finding a bit is slow, so where many are set it is quicker to test them all.
  template <int kBits>
  __device__ void write_indices(int* shared) const {
    std::uint32_t address = ptx::shared_address(shared);
#pragma unroll
    for (int i = 0; i < kBits; ++i) {
      if ((bits >> i & 1) == 0) continue;
      *ptx::shared_pointer<int>(address) = first + i;
      address += sizeof(int);
    }
  }
};

enum class Extent : bool { one_chunk, any };

/// The whole block makes every call. Entries of one chunk are read only once.
template <class Shape, Extent kExtent>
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
    walk(
        [&] {
          if (warp_entries() <= 0) return;
#pragma unroll
          for (int i = 0; i < kOwn; ++i) visit(merit(i));
        },
        [] {});
  }

  /// Calls `visit(marks)` for each chunk in turn.
  __device__ void mark_chunks(const auto& mark, const auto& visit) {
    Marks marks{};
    walk([&] { marks = {warp_entries() > 0 ? mark() : 0, first_marked()}; }, [&] { visit(marks); });
  }

  __device__ std::uint32_t reaching(const Cutoff& cutoff) const {
    const bool has_ties = cutoff.last_tie >= held_;
    const std::uint32_t bits = at_least(cutoff.merit + (has_ties ? 0 : 1));
    if (!has_ties || cutoff.last_tie - held_ >= kChunk) return bits;
    const int early = cutoff.last_tie + 1 - first_marked();
    const std::uint32_t late = early < kOwn ? ~0U << max(early, 0) : 0;
    return (bits & ~late) | at_least(cutoff.merit + 1);
  }

  __device__ std::uint32_t equal_to(Merit wanted) const { return at_least(~0U, wanted + 1); }

 private:
  static constexpr int kOwn = Shape::kOwn;
  static constexpr int kChunk = Shape::kChunk;
  // A squad of lanes loads neighbouring quads, so each lane gets one quad of each lane's marks.
  static constexpr int kSquad = kOwn / 4;
  static constexpr int kWarpEntries = WarpLanes::kCount * kOwn;

  __device__ static int member() { return static_cast<int>(threadIdx.x % kSquad); }

  __device__ Merit merit(int i) const { return own_[i / 4].values[i % 4]; }
  __device__ int first_marked() const { return held_ + kOwn * thread(); }

  /// From the start of this warp's part of the chunk.
  __device__ int warp_entries() const { return end_ - held_ - warp_ * kWarpEntries; }

  /// For each chunk, `use` has its merits, and `finish` runs while the next is on its way.
  __device__ void walk(const auto& use, const auto& finish) {
    if (kExtent == Extent::any && held_ != first_) load(first_);
    for (bool is_last = false; !is_last;) {
      use();
      is_last = kExtent == Extent::one_chunk || end_ - held_ <= kChunk;
      if (!is_last) load(held_ + kChunk);
      finish();
    }
  }

  __device__ void load(int chunk) {
    held_ = chunk;
    const int first = first_marked() - (kOwn - 4) * member();
    const Quad* const quads = quads_ + std::int64_t{first >> 2} * spacing_;
    if (warp_entries() >= kWarpEntries) {
#pragma unroll
      for (int i = 0; i < kSquad; ++i) own_[i] = quads[std::int64_t{i * kSquad} * spacing_];
      return;
    }
    const int left = end_ - first;
#pragma unroll
    for (int i = 0; i < kSquad; ++i) {
      own_[i] = {kPadding, kPadding, kPadding, kPadding};
      if (i * kOwn < left) own_[i] = quads[std::int64_t{i * kSquad} * spacing_];
    }
    if (warp_entries() > 0) {  // The last quad may hold anything beyond the end.
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (i % 4 > 0 && i / 4 * kOwn + i % 4 >= left) own_[i / 4].values[i % 4] = kPadding;
      }
    }
  }

  /// Of each merit less the `base`, where lower ones wrap round. `least` is not 0.
  __device__ std::uint32_t at_least(Merit least, Merit base = 0) const {
    constexpr int kHalf = kOwn / 2;
    std::uint32_t halves[2] = {};
#pragma unroll
    for (int i = kOwn - 1; i >= 0; --i)
      ptx::shift_in_carry(halves[i / kHalf], merit(i) - base, -least);
    std::uint32_t bits = halves[0] | halves[1] << kHalf;
    // The squad transposes its square of nibbles.
#pragma unroll
    for (int distance = kSquad / 2; distance > 0; distance /= 2) {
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
  int warp_ = uniform_warp();
  int held_;  ///< Where the chunk in `own_` starts.
  Quad own_[kSquad];
};

}  // namespace octavo::gpu::selection

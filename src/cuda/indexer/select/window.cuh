// The merits that one counting pass tells apart.
#pragma once

#include <bit>
#include <cstdint>

#include "cuda/indexer/select/entries.cuh"

namespace octavo::gpu::selection {

/// `kBins` bins of `2^shift` merits, from `low` on. The first and the last are *edges*, which also
/// count all that lies beyond them. Padding is always in the first.
template <int kBins>
struct Window {
  static constexpr int kBits = std::countr_zero(unsigned{kBins});

  Merit low;  ///< A multiple of a bin's size.
  int shift;

  /// No score's merit lies in its edges.
  __device__ static Window everything() { return {0, 32 - kBits}; }

  /// One that has these two well inside.
  __device__ static Window around(Merit lowest, Merit highest) {
    const Merit range = highest - lowest;
    const int shift = 32 - __clz(static_cast<int>((range / 2 + range / 8) >> (kBits - 1)));
    if (shift >= 32 - kBits) return everything();
    const Merit margin = ((Merit{kBins} << shift) - range) / 2;
    return {(lowest - min(margin, lowest)) >> shift << shift, shift};
  }

  __device__ static bool is_edge(int bin) { return bin == 0 || bin == kBins - 1; }

  /// Calls `body(bin_of)`, with the quickest function from a merit to its bin.
  __device__ void with_binning(const auto& body) const {
    if (shift == 0) {
      body([&](Merit merit) { return min(max(merit, low) - low, Merit{kBins - 1}); });
    } else {
      // Shifted merits cannot overflow, so one instruction subtracts, and clamps at both ends.
      const int first = static_cast<int>(low >> shift);
      body([&](Merit merit) {
        return __viaddmin_s32_relu(static_cast<int>(merit >> shift), -first, kBins - 1);
      });
    }
  }

  __device__ Merit start_of(int bin) const { return low + (static_cast<Merit>(bin) << shift); }

  /// One that spreads a bin over half of its own.
  __device__ Window within(int bin) const {
    const int finer = max(shift - (kBits - 1), 0);
    return {start_of(bin) - (1U << finer), finer};
  }
};

/// A few of a row's merits, which the block's first warp holds. Any would do, but a team's
/// blocks must see the same, so none may discard merits before their first exchange.
class Glimpse {
 public:
  Glimpse() = default;

  __device__ Glimpse(const Merit* merits, int length) {
    if (uniform_warp() > 0) return;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      // Steps of the golden ratio cover the row evenly, and follow no pattern that it may have.
      own_[i] = merits[__umulhi((kOwn * WarpLanes::index() + i) * 0x9E37'79B9U, length)];
    }
  }

  /// One that probably holds the row's `k`-th largest.
  template <class Window>
  __device__ Window window(int length, int k) const {
    const auto expected = static_cast<int>(
        __fdividef(static_cast<float>(k), static_cast<float>(length)) * kOwn * WarpLanes::kCount);
    Merit lowest = __reduce_min_sync(kAllLanes, min(min(own_[0], own_[1]), min(own_[2], own_[3])));
    Merit highest = __reduce_max_sync(kAllLanes, max(max(own_[0], own_[1]), max(own_[2], own_[3])));

    // Most merits stand for tiny floats, which scores of both signs span but hardly use. So where
    // the cutoff seems to lie within a few octaves of one end, only those are kept.
    constexpr Merit kFew = 2U << 23;  // An octave has a merit for each mantissa.
    constexpr Merit kSeveral = 6U << 23;
    const int doubt = min(2 + expected / 2, 8);  // Somewhat more than a count's standard deviation.
    const bool is_very_near_top = count_from(highest - kFew) > expected + 2 * doubt;
    const bool is_near_top = count_from(highest - kSeveral) > expected + doubt;
    const bool is_near_bottom = count_from(lowest + kSeveral) < expected - doubt;
    if (highest - lowest > kSeveral) {
      if (is_near_top) {
        lowest = highest - (is_very_near_top ? kFew : kSeveral);
      } else if (is_near_bottom) {
        highest = lowest + kSeveral;
      }
    }
    return Window::around(lowest, highest);
  }

 private:
  static constexpr int kOwn = 4;

  __device__ int count_from(Merit least) const {
    int count = 0;
#pragma unroll
    for (const Merit each : own_) count += each >= least ? 1 : 0;
    return WarpLanes::sum(count);
  }

  Merit own_[kOwn]{};
};

}  // namespace octavo::gpu::selection

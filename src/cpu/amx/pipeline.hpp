// One strip's way through a panel, for either format.
//
// A *stage* of the strip's weights is decoded into L1, and multiplies the panel's bands two at a
// time. Each such *pass* takes several *steps* along K, one square deep. After each step a share of
// a later stage is prefetched: all at once, the requests would stall the core.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "cpu/amx/kernels.hpp"
#include "cpu/amx/lines.hpp"
#include "cpu/amx/registers.hpp"

namespace octavo::cpu::amx {

/// A line for each channel: two squares.
using StepWeights = std::array<Words, kStripChannels>;

/// Registers 0 to 3 hold sums. Calls `visit<register>(half of the strip, band)` for those in use.
template <int kBands>
[[gnu::always_inline]] inline void for_each_sum(auto visit) {
  visit.template operator()<0>(0, 0);
  visit.template operator()<1>(1, 0);
  if constexpr (kBands == 2) {
    visit.template operator()<2>(0, 1);
    visit.template operator()<3>(1, 1);
  }
}

/// Registers 4 and 5 take weights, and 6 and 7 tokens, which pass through L1 only once.
template <class Format, int kBands>
[[gnu::always_inline]] inline void multiply_step(const StepWeights& weights, const Square* tokens,
                                                 std::ptrdiff_t band_stride) {
  stream<6>(tokens);
  load<4>(weights.data());
  Format::template add_products<0, 4, 6>();
  load<5>(&weights[kSide]);
  Format::template add_products<1, 5, 6>();
  if constexpr (kBands == 2) {
    stream<7>(tokens + band_stride);
    Format::template add_products<2, 4, 7>();
    Format::template add_products<3, 5, 7>();
  }
}

/// Near a strip's end, the stages ahead are the next strip's. A prefetcher must always be inlined:
/// GCC takes a call that only prefetches to have no effect, and drops it.
template <class Format>
[[gnu::always_inline]] inline auto prefetcher_during(int stage, const Format& format) {
  const int stages = format.stages();
  const int ahead = stage + std::min(Format::kStagesAhead, stages);
  return ahead < stages ? format.prefetcher(format.strip().weights, ahead)
                        : format.prefetcher(format.strip().upcoming, ahead - stages);
}

/// A stage has at most `Format::kSteps` steps, and is prefetched in `Format::kShares` shares.
template <class Format, int kBands>
[[gnu::always_inline]] inline void run_stages(const Panel& panel, const auto& strip) {
  const Registers registers;
  Format format(panel, strip);
  const int bands = panel.bands;
  const std::ptrdiff_t band_stride = std::ssize(panel.segments) * Format::kSegmentSquares;
  const int stage_steps = bands / kBands * Format::kSteps;
  std::array<StepWeights, Format::kSteps> weights;
  const Square* tokens = panel.squares;

  for (int stage = 0; stage < format.stages(); ++stage, tokens += Format::kSteps) {
    const int steps = format.decode(stage, weights.data());
    const auto ahead = prefetcher_during(stage, format);
    int share = 0;
    int owed = 0;  // In shares, times `stage_steps`.
    for (int band = 0; band < bands; band += kBands) {
      format.start_pass(band);
#pragma GCC unroll 4
      for (int step = 0; step < Format::kSteps; ++step) {
        if (step < steps) {
          multiply_step<Format, kBands>(weights[step], tokens + band * band_stride + step,
                                        band_stride);
        }
        format.after_step(step);
        for (owed += Format::kShares; owed >= stage_steps; owed -= stage_steps)
          ahead.prefetch(share++);
      }
      format.end_pass(stage, band);
    }
  }
  format.finish();
}

template <template <int kBands> class Format>
[[gnu::always_inline]] inline void multiply(const Panel& panel, const auto& strip) {
  if (panel.bands == 1) {
    run_stages<Format<1>, 1>(panel, strip);
  } else {
    run_stages<Format<2>, 2>(panel, strip);
  }
}

}  // namespace octavo::cpu::amx

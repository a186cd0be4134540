// One strip's way through a panel, for either type of operand.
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
template <class Stages, int kBands>
[[gnu::always_inline]] inline void multiply_step(const StepWeights& weights, const Square* tokens,
                                                 std::ptrdiff_t band_stride) {
  stream<6>(tokens);
  load<4>(weights.data());
  Stages::template add_products<0, 4, 6>();
  load<5>(&weights[kSide]);
  Stages::template add_products<1, 5, 6>();
  if constexpr (kBands == 2) {
    stream<7>(tokens + band_stride);
    Stages::template add_products<2, 4, 7>();
    Stages::template add_products<3, 5, 7>();
  }
}

/// Near a strip's end, the stages ahead are the next strip's. A prefetcher must always be inlined:
/// GCC takes a call that only prefetches to have no effect, and drops it.
template <class Stages>
[[gnu::always_inline]] inline auto prefetcher_during(int stage, const Stages& stages) {
  const int count = stages.count();
  const int ahead = stage + std::min(Stages::kStagesAhead, count);
  return ahead < count ? stages.prefetcher(stages.strip().weights, ahead)
                       : stages.prefetcher(stages.strip().upcoming, ahead - count);
}

/// A stage has at most `Stages::kSteps` steps, and is prefetched in `Stages::kShares` shares.
template <class Stages, int kBands>
[[gnu::always_inline]] inline void run_stages(const Panel& panel, const auto& strip) {
  const Registers registers;
  Stages stages(panel, strip);
  const int bands = panel.bands;
  const std::ptrdiff_t band_stride = std::ssize(panel.segments) * Stages::kSegmentSquares;
  const int stage_steps = bands / kBands * Stages::kSteps;
  std::array<StepWeights, Stages::kSteps> weights;
  const Square* tokens = panel.squares;

  for (int stage = 0; stage < stages.count(); ++stage, tokens += Stages::kSteps) {
    const int steps = stages.decode(stage, weights.data());
    const auto ahead = prefetcher_during(stage, stages);
    int share = 0;
    int owed = 0;  // In shares, times `stage_steps`.
    for (int band = 0; band < bands; band += kBands) {
      stages.start_pass(band);
#pragma GCC unroll 4
      for (int step = 0; step < Stages::kSteps; ++step) {
        if (step < steps) {
          multiply_step<Stages, kBands>(weights[step], tokens + band * band_stride + step,
                                        band_stride);
        }
        stages.after_step(step);
        for (owed += Stages::kShares; owed >= stage_steps; owed -= stage_steps)
          ahead.prefetch(share++);
      }
      stages.end_pass(stage, band);
    }
  }
  stages.finish();
}

template <template <class, int kBands> class Stages, class Source>
[[gnu::always_inline]] inline void multiply(const Panel& panel, const auto& strip) {
  if (panel.bands == 1) {
    run_stages<Stages<Source, 1>, 1>(panel, strip);
  } else {
    run_stages<Stages<Source, 2>, 2>(panel, strip);
  }
}

}  // namespace octavo::cpu::amx

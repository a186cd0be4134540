#include "plan/sm80/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "plan/cost.hpp"

namespace octavo::plan::sm80 {
namespace {

/// What one matrix of weights meets.
struct Load {
  double token_tiles;
  double tokens;  ///< That are loaded and stored, in each tile.
  double weight_reads;
};

/// Experts' loads vary about `m`, so on average a little over half of their last tile is empty. The
/// tiles of a tall one follow each other, so each reads the weights from memory again.
Load load_of(const Request& request, const Kernel& kernel) {
  const double m = request.m;
  const double most = kernel.tokens;
  if (!request.is_grouped()) {
    const double tiles = std::ceil(m / most);
    return {tiles, m / tiles, 1};
  }
  const double tiles = std::max(1.0, 0.6 + m / most);
  return {tiles, std::min(most, m / tiles + kMmaTokens), tiles};
}

/// The instructions that change the scales of one fragment's eight sums, in each stage. A product
/// of two scales comes first, for each sum or for each of the two tokens, if those have scales.
int scaling_instructions(const Kernel& kernel) {
  if (!kernel.scales_sums()) return 0;
  if (!kernel.operands.has_quantized_tokens()) return 8;
  return kernel.scale_steps * (1 + 8 + (kernel.channels_per_scale == 1 ? 8 : 2));
}

/// A scheduler's cycles for one warp's share of a stage.
double round_cycles(const Choice& choice, double tokens, const Costs& costs) {
  constexpr int kWideningSlots = 16;  // For eight codes: see `widen`.
  const Kernel& kernel = choice.shape();
  // Only the kernels that are compiled for groups skip the fragments that have no tokens.
  const double fragments = kernel.work == Work::grouped ? tokens / kMmaTokens : kernel.fragments();
  // Ada does not widen, but a target does not say so. Its FP8 times are overestimates.
  // A segment is four steps of two mma.sync, and two reads of a fragment. Widening doubles both.
  const int widening = kernel.widens_tokens() ? 2 : 1;
  const double mmas = fragments * 8 * widening * kernel.segments;
  const double reads = fragments * 2 * widening * kernel.segments;
  // A warp's 32 channels are one for each lane, and a turn's 8 tokens a quarter of one.
  const int turns = kernel.turns(choice.slice_warps);
  const int scaling =
      kernel.scaling == Scaling::weights ? kernel.operands.description().slots_to_scale : 0;
  const double decoding = kernel.widens_tokens()
                              ? (1 + turns / 4.0) * kernel.depth() / 8 * kWideningSlots
                              : kernel.depth() / 8.0 * (kernel.operands.decode_slots() + scaling);
  const double others = reads + decoding + fragments * scaling_instructions(kernel);
  return mmas * costs.mma_cycles + (others + costs.round_instructions) * costs.instruction_cycles;
}

}  // namespace

double predict_microseconds(const Request& request, const Choice& choice, const Costs& costs) {
  const Kernel& kernel = choice.shape();
  const Target& target = request.target;
  const TileGrid grid = choice.grid(request.m, request.n, request.k);
  const int experts = std::max(request.experts, 1);
  const Load load = load_of(request, kernel);
  const double tiles = load.token_tiles * grid.channel_tiles * experts;
  const double blocks = std::ceil(tiles / request.sms);  // On the busiest SM.
  const double resident = std::min<double>(blocks, choice.resident_blocks(request));
  const double waves = request.is_grouped() ? blocks / resident : std::ceil(blocks / resident);
  const double rounds = ceil_div(grid.k_blocks, choice.split);
  const int in_flight = choice.stages - kernel.idle_stages();

  const double round = round_cycles(choice, load.tokens, costs);
  // The interleaved mainloop takes a round to get ahead of its own multiplications.
  const bool interleaves = kernel.mainloop == Mainloop::interleaved;
  const double warp = (rounds + (interleaves ? 1 : 0)) * round + costs.tile_cycles +
                      load.tokens * costs.store_cycles;
  // It then fills its own gaps, so it stalls half as much.
  const double stalled = costs.stalled_share / (interleaves ? 2 : 1);
  // Warps that wait at one barrier stall together, so they fill fewer of each other's gaps.
  const int in_step = kernel.has_slice_barriers() ? 0 : ceil_div(choice.warps(), kSchedulers) - 1;
  const double warps_in_turn = std::ceil(blocks * choice.warps() / kSchedulers) +
                               (stalled + costs.in_step_share * in_step / resident) * waves;
  // Each later tile starts with an empty ring, which other blocks on the SM make up for.
  const double refilling = (waves - 1) * costs.trip_microseconds / resident;
  const double computing = warp * warps_in_turn / target.clock_mhz + refilling;

  // The weight-only mainloop starts its loads half way through a round.
  const double rounds_ahead = in_flight - (kernel.mainloop == Mainloop::weight_only ? 0.5 : 0);
  const double waiting = waves * rounds * costs.trip_microseconds / rounds_ahead;
  // Some loads are late even where most are in time, and only another block can fill that gap.
  const double late_rounds = kernel.most_in_flight() > 1 ? waves * (rounds - 1) : 0;
  const double late = late_rounds * costs.late_cycles / rounds_ahead / resident / target.clock_mhz;

  const double row_bytes = static_cast<double>(grid.k_blocks) *
                           (kernel.weight_code_bytes() +
                            (kernel.mainloop == Mainloop::records ? choice.scale_bytes : 0)) /
                           kWarpChannels;
  const double bandwidth = costs.memory_efficiency * target.memory_bytes;
  const double from_memory = load.weight_reads * experts * request.n * row_bytes / bandwidth;

  const double tile_bytes =
      choice.channels() * row_bytes + load.tokens * grid.k_blocks * kernel.row_bytes();
  const double from_l2 = blocks * tile_bytes / costs.l2_bytes_per_cycle / target.clock_mhz;

  // Nothing is multiplied until the first stage lands, and that shares the way with the others.
  const double bytes_in_flight = resident * in_flight * choice.warps() * kernel.weight_code_bytes();
  const double filling = costs.trip_microseconds + costs.queued_share * bytes_in_flight /
                                                       costs.l2_bytes_per_cycle / target.clock_mhz;
  return costs.launch_microseconds + choice.warps() * costs.warp_microseconds + filling + late +
         bottleneck({computing, waiting, from_memory, from_l2});
}

}  // namespace octavo::plan::sm80

#include "plan/matmul_plan.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <sstream>

#include "numeric/view.hpp"
#include "plan/cost_model.hpp"
#include "plan/remembered.hpp"
#include "plan/sm80/choices.hpp"

namespace octavo::plan {
namespace {

constexpr int kMaxStages = 16;
constexpr int kLongSteps = 24;  // Stages that one block of a split takes.

/// Whether a fine kernel's twin with fewer scales could do the job. Besides being faster, that
/// gives every plan of a problem the same steps along K, and so the same bits unless K is split.
bool is_needlessly_fine(const KernelShape& shape, const Request& request) {
  if (shape.k_per_scale < kBlockK) {
    return blocks_hold(2 * shape.k_per_scale, request.block_cols, request.k);
  }
  return shape.channels_per_scale == 1 && blocks_hold(kSlabRows, request.block_rows, request.n);
}

bool suits(const KernelShape& shape, const Request& request) {
  if (shape.format != request.format) return false;
  return shape.is_w4a8() || (reads_scales(shape, request) && !is_needlessly_fine(shape, request));
}

/// The deepest ring with which `resident` blocks fit on an SM.
int deepest_ring(Choice choice, int resident, int most = kMaxStages) {
  const int budget = kSharedBytesPerSm / resident - kReservedBytesPerBlock;
  choice.stages = std::min({most, kMaxStages, budget / stage_bytes(choice.shape())});
  while (choice.stages > 0 && choice.layout().bytes > budget) --choice.stages;
  return choice.stages;
}

/// Where a block has several tiles, room for the courier to hold one's results is worth a stage.
int persistent_stages(Choice choice, bool several_each) {
  constexpr int kShallowest = 3;
  choice.stages = deepest_ring(choice, 1);
  while (several_each && choice.stages > kShallowest &&
         choice.layout().panels < panels_per_tile(choice.shape()))
    --choice.stages;
  return choice.stages;
}

/// Whether to leave no room for a second block. Given room, an SM that is idle when the kernel
/// starts may be dealt two of its blocks, and W4A8's take turns at decoding. For few tokens and
/// short K, that costs less than to keep the next kernel's blocks out.
bool wants_own_sm(const KernelShape& shape, int steps) {
  return shape.is_w4a8() && shape.max_resident() > 1 &&
         (!shape.uses_mma_sync() || steps >= kLongSteps);
}

/// Enough to keep memory busy. In a long stream, more only slow it down.
int useful_stages(const KernelShape& shape, int streams, int steps) {
  constexpr int kBytesInFlight = 7'500'000;
  constexpr int kLeast = 4;
  if (steps < kLongSteps) return steps;
  const int weight_bytes = stage_bytes(shape) - shape.tokens * kBlockK;
  return std::max(ceil_div(kBytesInFlight / weight_bytes, streams), kLeast);
}

/// As a rule this leaves room for all of an SM's blocks at once, and for one of the next kernel's
/// beside a lone one.
int split_k_stages(const Request& request, const Choice& choice, const TileGrid& grid) {
  constexpr int kShallowest = 3;
  constexpr int kStagesInStep = 6;  // More are slower where several blocks read the same weights.
  const KernelShape& shape = choice.shape();
  const int split = choice.split;
  const int steps = ceil_div(grid.k_blocks, split);
  const int blocks = grid.token_tiles * grid.channel_tiles * split;
  if (blocks <= reachable_sms(request, split) && wants_own_sm(shape, steps)) {
    return deepest_ring(choice, 2) + 1;
  }
  const int resident = std::min(std::max(2, ceil_div(blocks, request.sms)), shape.max_resident());
  const bool shares_weights = !shape.swapped() && grid.token_tiles > 1;
  const int useful =
      shares_weights ? kStagesInStep : useful_stages(shape, grid.channel_tiles * split, steps);
  // Two at least: the mainloop waits for one stage before it releases the last.
  return std::max(deepest_ring(choice, resident, useful), std::clamp(steps, 2, kShallowest));
}

template <class Visit>
void for_each_persistent(const Request& request, int kernel, const TileGrid& grid, Visit visit) {
  for (const Multicast multicast : {Multicast::none, Multicast::tokens, Multicast::weights}) {
    Choice choice{.kernel = kernel, .multicast = multicast, .k_blocks = grid.k_blocks};
    choice.stages = persistent_stages(choice, grid.paired_tiles(multicast) > request.sms);
    const bool lone_tile = (multicast == Multicast::weights && grid.token_tiles == 1) ||
                           (multicast == Multicast::tokens && grid.channel_tiles == 1);
    if (lone_tile || request.sms < choice.cluster()) continue;
    visit(choice,
          std::min(grid.paired_tiles(multicast), request.sms - request.sms % choice.cluster()));
  }
}

/// Such a tile is of use only in a single wave, and with tokens for every warpgroup.
bool fits_unswapped(const Request& request, const Choice& choice, int blocks) {
  const KernelShape& shape = choice.shape();
  return blocks <= shape.max_resident() * reachable_sms(request, choice.split) &&
         request.m > shape.tokens - kSlabRows && choice.layout().bytes <= kMaxSharedBytes;
}

template <class Visit>
void for_each_split_k(const Request& request, int kernel, const TileGrid& grid, Visit visit) {
  constexpr int kMostSplitBlocksPerSm = 3;
  const int tiles = grid.token_tiles * grid.channel_tiles;
  // Splitting changes the order of the sums, and the best split depends on M.
  const int most = request.batch_invariant ? 1 : std::min(kMaxSplit, grid.k_blocks);
  for (int split = 1; split <= most; ++split) {
    const int blocks = tiles * split;
    if (request.capped && blocks > request.sms) break;
    Choice choice{.kernel = kernel, .split = split, .k_blocks = grid.k_blocks};
    choice.stages = split_k_stages(request, choice, grid);
    if (choice.shape().swapped() || fits_unswapped(request, choice, blocks)) visit(choice, blocks);
    if (blocks > kMostSplitBlocksPerSm * request.sms - tiles) break;
  }
}

template <class Visit>
void for_each_sm90_plan(const Request& request, Visit visit) {
  const auto visit_choice = [&](const Choice& choice, int blocks) {
    visit(MatmulPlan{Route::of(request, blocks), choice});
  };
  for (int kernel = 0; kernel < kKernelCount; ++kernel) {
    const KernelShape& shape = kKernels.at(kernel);
    if (!suits(shape, request)) continue;
    const TileGrid grid = TileGrid::of(shape, request.m, request.n, request.k);
    if (shape.family == Family::persistent) {
      for_each_persistent(request, kernel, grid, visit_choice);
    } else {
      for_each_split_k(request, kernel, grid, visit_choice);
    }
  }
}

/// Multicast costs a large tile no time, and saves power. That raises the clock only after it has
/// settled, so the short runs that the model is fitted to do not show it.
MatmulPlan paired_if_free(const Request& request, const MatmulPlan& plan, float microseconds) {
  constexpr float kLongMicroseconds = 50;
  const Choice& choice = plan.choice;
  const KernelShape& shape = choice.shape();
  const bool can_pair = !shape.splits() && choice.multicast == Multicast::none;
  if (!can_pair || !shape.is_large() || microseconds < kLongMicroseconds) return plan;
  const TileGrid grid = TileGrid::of(shape, request.m, request.n, request.k);
  const auto waves = [&](Multicast multicast, int blocks) {
    return ceil_div(grid.paired_tiles(multicast), blocks);
  };
  MatmulPlan best = plan;
  for_each_persistent(request, choice.kernel, grid, [&](const Choice& paired, int blocks) {
    const bool is_free = waves(paired.multicast, blocks) == waves(Multicast::none, plan.blocks);
    if (is_free && best.choice.cluster() == 1) best = {Route::of(request, blocks), paired};
  });
  return best;
}

MatmulPlan cheapest_sm90_plan(const Request& request) {
  constexpr float kLaunchSaved = 0.8F;  // Microseconds.
  MatmulPlan best;
  float least = std::numeric_limits<float>::infinity();
  for_each_sm90_plan(request, [&](const MatmulPlan& plan) {
    // A lone token mostly comes from `linear`, which this kernel saves another.
    const bool may_quantize =
        request.m == 1 && plan.choice.kernel == quantizing_kernel(request.format);
    const float cost = predict_microseconds(request, plan) - (may_quantize ? kLaunchSaved : 0);
    if (cost < least) {
      least = cost;
      best = plan;
    }
  });
  return paired_if_free(request, best, least);
}

bool has_room_to_quantize(const Choice& choice) {
  const int steps = ceil_div(choice.k_blocks, choice.split);
  // All of a block's codes lie in the stages' rows for tokens.
  if (choice.shape().is_w4a8()) return steps <= choice.stages * choice.shape().tokens;
  // A pass waits for all its stages at once, while the mainloop holds on to the one before them.
  return choice.stages > kQuantizedStagesPerPass || steps <= choice.stages;
}

MatmulPlan sm80_plan(const Request& request, const sm80::Launches& launches) {
  const auto& [main, tail] = launches;
  return {Route::of(request, blocks_for(request, main, request.n - tail.channels)), {}, main, tail};
}

/// Every back end has one, but a GPU takes it only as a detour.
MatmulPlan untuned_plan(const Request& request) {
  return {Route::of(request, std::int64_t{ceil_div(request.m, kAnyLayoutTile)} *
                                 ceil_div(request.n, kAnyLayoutTile))};
}

}  // namespace

MatmulPlan best_plan(const Request& request) {
  if (const MatmulPlan plan = untuned_plan(request); !plan.is_tuned()) return plan;
  if (request.backend == Backend::sm90) return remembered<cheapest_sm90_plan>(request);
  return sm80_plan(request, remembered<sm80::best_launches>(request));
}

std::vector<MatmulPlan> all_plans(const Request& request) {
  if (const MatmulPlan plan = untuned_plan(request); !plan.is_tuned()) return {plan};
  std::vector<MatmulPlan> plans;
  if (request.backend == Backend::sm90) {
    for_each_sm90_plan(request, [&](const MatmulPlan& plan) { plans.push_back(plan); });
  } else {
    for (const auto& launches : sm80::all_launches(request))
      plans.push_back(sm80_plan(request, launches));
  }
  return plans;
}

bool can_quantize(const MatmulPlan& plan, const ConstMatrix& x) {
  if (plan.backend != Backend::sm90 || !plan.is_tuned()) return false;
  const Choice& choice = plan.choice;
  return choice.kernel == quantizing_kernel(choice.shape().format) &&
         has_room_to_quantize(choice) && x.rows == 1 && size_of(x.dtype) == 2 && x.cols % 16 == 0 &&
         has_aligned_rows(x, 16);
}

/// Pairs always fit, since SMs come in pairs. A larger cluster lies within one GPC, and an H100
/// acts as if 120 of its 132 SMs were in GPCs of 16, each of which is left with a remainder.
int reachable_sms(const Request& request, int split) {
  constexpr int kGpcSms = 16;
  if (split <= 2 || request.capped) return std::max(request.sms, split);
  const int sms = request.sms * 120 / kH100.sm_count;
  return split * std::max(sms / kGpcSms * (kGpcSms / split) + sms % kGpcSms / split, 1);
}

std::string describe(const KernelShape& shape) {
  std::ostringstream text;
  text << (shape.splits() ? "split_k" : "persistent") << " tile=" << shape.tokens << 'x'
       << shape.channels;
  if (shape.is_w4a8()) return text.str() + " w4a8";
  text << " scales=" << shape.channels_per_scale << 'x' << shape.k_per_scale;
  if (shape.keeps_token_rows) text << " unswapped";
  return text.str();
}

std::string describe(const MatmulPlan& plan) {
  if (!plan.is_tuned()) return describe_untuned(plan);
  if (plan.backend == Backend::sm80) return describe(plan.sm80, plan.blocks, plan.tail);
  std::ostringstream text;
  const Choice& choice = plan.choice;
  constexpr std::array kMulticastNames = {"none", "tokens", "weights"};
  text << "sm90 " << describe(choice.shape()) << " split=" << choice.split
       << " multicast=" << kMulticastNames.at(static_cast<int>(choice.multicast))
       << " stages=" << choice.stages << " blocks=" << plan.blocks
       << " shared=" << choice.layout().bytes << " workspace=0";
  return text.str();
}

}  // namespace octavo::plan

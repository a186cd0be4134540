#include "plan/sm90/launch.hpp"

#include <algorithm>
#include <array>
#include <sstream>

#include "plan/cost.hpp"
#include "plan/sm90/cost_model.hpp"

namespace octavo::plan::sm90 {
namespace {

constexpr double kQuantizerLaunchMicroseconds = 2;
constexpr int kMaxStages = 16;
constexpr int kShallowest = 3;
constexpr int kLongSteps = 24;  // Stages that one block of a split takes.

/// Whether a fine kernel's twin with fewer scales could do the job. Besides being faster, that
/// gives every plan of a problem the same steps along K, and so the same bits unless K is split.
bool is_needlessly_fine(const KernelShape& shape, const Request& request) {
  if (shape.k_per_scale < shape.depth) return request.values_share_scale(2 * shape.k_per_scale);
  const int coarse_run = request.is_grouped() ? shape.channels : kMmaRows;
  return shape.channels_per_scale == 1 &&
         (request.scales_once() || request.channels_share_scale(coarse_run));
}

bool suits(const KernelShape& shape, const Request& request) {
  if (shape.operands != request.operands) return false;
  if ((shape.family == Family::grouped) != request.is_grouped()) return false;
  if (shape.slices > 1 && !request.may_split()) return false;
  if (shape.has_records()) {
    // Sums are promoted once a record, so one scale must serve all of it.
    return !shape.promotes() || request.records.groups() == 1 ||
           (request.records.scale_type == DType::e8m0 && request.has_close_scales);
  }
  if (shape.promotes() && is_needlessly_fine(shape, request)) return false;
  return request.scales_once() || (request.channels_share_scale(shape.channels_per_scale) &&
                                   request.values_share_scale(shape.k_per_scale));
}

bool can_quantize(const Request& request, const Launch& launch) {
  if (!request.has_lone_token) return false;
  const KernelShape& shape = launch.shape();
  const int steps = ceil_div(launch.grid.k_blocks, launch.split);
  // With one scale for the row, all of a block's codes lie in the stages' rows for tokens.
  if (!shape.promotes()) return steps <= launch.stages * shape.tokens;
  // A pass waits for all its stages at once, while the mainloop holds on to the one before them.
  return !request.scales_once() && request.block_cols == shape.depth &&
         (launch.stages > kQuantizedStagesPerPass || steps <= launch.stages);
}

/// The deepest ring with which `resident` blocks fit on an SM.
int deepest_ring(Launch launch, int resident, int most = kMaxStages) {
  const int budget = kSharedBytesPerSm / resident - kReservedBytesPerBlock;
  const int stage = std::max(stage_bytes(launch.shape(), launch.records), 1);
  launch.stages = std::min({most, kMaxStages, budget / stage});
  while (launch.stages > 0 && launch.layout().bytes > budget) --launch.stages;
  return launch.stages;
}

/// Where a block has several tiles, room to stage all of one's results is worth a stage.
int persistent_stages(Launch launch, bool several_each) {
  launch.stages = deepest_ring(launch, 1);
  while (several_each && launch.stages > kShallowest &&
         launch.layout().buffers < useful_buffers(launch.shape())) {
    --launch.stages;
  }
  return launch.stages;
}

/// Whether a single wave should leave no room for a second block. Given room, the next kernel can
/// start early, which counts in short work. But the ring is then shallower, and an SM that is idle
/// when the kernel starts may be dealt two of its blocks.
bool wants_own_sm(const KernelShape& shape, int steps, int shared_ring) {
  if (shape.max_resident() == 1) return false;  // Its registers see to that.
  if (steps >= kLongSteps) return shape.tokens > 16 || shape.consumers() > 1;
  return shared_ring <= kShallowest + 1 && steps > 2 * shared_ring;
}

/// Enough to keep memory busy. In a long stream, more only slow it down, and so they do in any
/// stream of records, which are consumed more slowly.
int useful_stages(const KernelShape& shape, int streams, int steps) {
  constexpr int kLeast = 4;
  if (steps < kLongSteps && !shape.has_records()) return steps;
  const int bytes_in_flight = shape.has_records() ? 5'000'000 : 7'500'000;
  const int weight_bytes = shape.channels * shape.weight_row_bytes();
  return std::min(steps, std::max(ceil_div(bytes_in_flight / weight_bytes, streams), kLeast));
}

/// As a rule this leaves room for all of an SM's blocks at once, and for one of the next kernel's
/// beside a lone one.
int split_k_stages(const Request& request, const Launch& launch) {
  constexpr int kStagesInStep = 6;  // More are slower where several blocks read the same weights.
  const KernelShape& shape = launch.shape();
  const TileGrid& grid = launch.grid;
  const int steps = ceil_div(grid.k_blocks, launch.split);
  const int shared_ring = deepest_ring(launch, 2);
  if (launch.blocks <= reachable_sms(request, launch.split) &&
      wants_own_sm(shape, steps, shared_ring)) {
    return deepest_ring(launch, 1, std::max(shared_ring, kStagesInStep) + 1);
  }
  const int resident =
      std::min(std::max(2, ceil_div(launch.blocks, request.sms)), shape.max_resident());
  const bool shares_weights = !shape.swapped && grid.token_tiles > 1;
  const int useful = shares_weights
                         ? kStagesInStep
                         : useful_stages(shape, grid.channel_tiles * launch.split, steps);
  // Two at least: the mainloop waits for one stage before it releases the last.
  return std::max(deepest_ring(launch, resident, useful), std::clamp(steps, 2, kShallowest));
}

/// Decoding records limits even a few tokens, so the SM with the most blocks ends last. Blocks are
/// dealt wherever there is room, so a long launch takes enough shared memory to be dealt evenly.
int bytes_to_spread(const Request& request, const Launch& launch) {
  constexpr int kLeastSteps = 12;
  const int reach = reachable_sms(request, launch.split);
  const int steps = ceil_div(launch.grid.k_blocks, launch.split);
  if (!launch.shape().has_records() || reach == 0 || steps < kLeastSteps) return 0;
  const int each = ceil_div(launch.blocks, reach);
  if (each == 1 || each >= launch.shape().max_resident()) return 0;
  return round_up(kSharedBytesPerSm / (each + 1), kReservedBytesPerBlock);
}

void offer_persistent(const Request& request, Launch launch, std::vector<Launch>& launches) {
  for (const Multicast multicast : {Multicast::none, Multicast::tokens, Multicast::weights}) {
    launch.multicast = multicast;
    const bool lone_tile = (multicast == Multicast::weights && launch.grid.token_tiles == 1) ||
                           (multicast == Multicast::tokens && launch.grid.channel_tiles == 1);
    // Half a tile's records would not start on the boundary that TMA needs, and are few bytes.
    if (multicast == Multicast::weights && launch.shape().has_records()) continue;
    if (lone_tile || request.sms < launch.cluster()) continue;
    const int tiles = launch.grid.paired_tiles(multicast);
    launch.blocks = std::min(tiles, reachable_sms(request, launch.cluster()));
    launch.stages = persistent_stages(launch, tiles > launch.blocks);
    if (launch.blocks > 0) launches.push_back(launch);
  }
}

/// An unswapped tile is of use only in a single wave, and with tokens for every warpgroup.
bool is_worth_splitting(const Request& request, const Launch& launch) {
  const KernelShape& shape = launch.shape();
  const int reach = reachable_sms(request, launch.split);
  if (reach == 0 || launch.layout().bytes > kMaxSharedBytes) return false;
  if (shape.swapped) return !shape.quantizes || can_quantize(request, launch);
  return launch.blocks <= shape.max_resident() * reach && request.m > shape.tokens - kMmaRows;
}

void offer_split_k(const Request& request, Launch launch, std::vector<Launch>& launches) {
  constexpr int kMostSplitBlocksPerSm = 3;
  const int tiles = launch.grid.token_tiles * launch.grid.channel_tiles;
  const int most = request.may_split() ? std::min(kMaxCluster, launch.grid.k_blocks) : 1;
  for (launch.split = 1; launch.split <= most; ++launch.split) {
    launch.blocks = tiles * launch.split;
    if (request.capped && launch.blocks > request.sms) break;
    Launch sized = launch;
    sized.stages = split_k_stages(request, launch);
    sized.least_bytes = bytes_to_spread(request, launch);
    if (is_worth_splitting(request, sized)) launches.push_back(sized);
    if (launch.blocks > kMostSplitBlocksPerSm * request.sms - tiles) break;
  }
}

/// The host never sees the counts, so each tile's shape, and whether to split K, are chosen on the
/// device. Tiles that drift apart lose L2's merging of their requests, so blocks work in pairs.
Launch grouped_launch(const Request& request, Launch launch) {
  // An odd tile is paired with one beyond the edge, which is waste unless there are many.
  constexpr int kManyTiles = 16;
  const int across = launch.grid.channel_tiles;
  if (reachable_sms(request, 2) > 0 && (across % 2 == 0 || across > kManyTiles)) {
    launch.multicast = Multicast::tokens;
  }
  launch.blocks = reachable_sms(request, launch.cluster());
  launch.stages = deepest_ring(launch, 1);
  // A part of K must be long enough to repay the trip through memory that sums the parts.
  constexpr int kShortestPart = 8;
  const int parts = std::min(launch.grid.k_blocks / kShortestPart, kMaxCluster);
  launch.split = request.may_split() && parts >= kLeastSplit ? parts : 1;
  return launch;
}

}  // namespace

std::size_t Launch::counter_bytes() const {
  return std::size_t{kCounterBytes} * (1 + (split > 1 ? blocks * shape().consumer_warps() : 0));
}

std::size_t Launch::workspace_bytes() const {
  if (shape().family != Family::grouped) return 0;
  const std::size_t tile_bytes = sizeof(float) * shape().tokens * shape().channels;
  return counter_bytes() + (split > 1 ? blocks * tile_bytes : 0);
}

std::vector<Launch> launches_for(const Request& request) {
  std::vector<Launch> launches;
  for (int kernel = 0; kernel < kKernelCount; ++kernel) {
    const KernelShape& shape = kKernels.at(kernel);
    if (!suits(shape, request)) continue;
    const Launch launch{.kernel = kernel,
                        .grid = TileGrid::of(shape.tokens, shape.channels, request.m, request.n,
                                             request.k, shape.depth, shape.operands.token_bytes()),
                        .records = request.records,
                        .repeats_slot = has_float_scales(shape) && request.scales_once()};
    if (shape.family == Family::persistent) {
      offer_persistent(request, launch, launches);
    } else if (shape.family == Family::split_k) {
      offer_split_k(request, launch, launches);
    } else {
      launches.push_back(grouped_launch(request, launch));
    }
  }
  const double quantizer = quantizer_microseconds(request, kQuantizerLaunchMicroseconds);
  for (Launch& launch : launches) {
    launch.microseconds = static_cast<float>(predict_microseconds(request, launch) +
                                             (launch.quantizes() ? 0 : quantizer));
  }
  return launches;
}

int reachable_sms(const Request& request, int cluster) {
  if (cluster == 1) return request.sms;
  return cluster * std::min(request.target.clusters.at(cluster - 1), request.sms / cluster);
}

std::string describe(const Launch& launch) {
  constexpr std::array kFamilyNames = {"persistent", "split_k", "grouped"};
  constexpr std::array kMulticastNames = {"none", "tokens", "weights"};
  const KernelShape& shape = launch.shape();
  std::ostringstream text;
  text << "sm90 " << kFamilyNames.at(static_cast<int>(shape.family)) << ' '
       << (shape.quantizes ? "quantizing " : "") << describe(shape.operands)
       << " tile=" << shape.tokens << 'x' << shape.channels;
  if (shape.promotes() && has_float_scales(shape) && !launch.repeats_slot) {
    text << " scales=" << shape.channels_per_scale << 'x' << shape.k_per_scale;
  }
  if (shape.slices > 1) text << " sliced";
  text << (shape.family == Family::grouped ? " max_splits=" : " splits=") << launch.split
       << " multicast=" << kMulticastNames.at(static_cast<int>(launch.multicast))
       << " stages=" << launch.stages << " blocks=" << launch.blocks
       << " shared=" << launch.layout().bytes << " workspace=" << launch.workspace_bytes();
  return text.str();
}

}  // namespace octavo::plan::sm90

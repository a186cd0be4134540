#include "plan/sm90/cost_model.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

#include "plan/cost.hpp"

namespace octavo::plan::sm90 {
namespace {

constexpr int kLanes = kSchedulers * kWarpSize;

/// Of the rated bandwidth, a kernel that only streams reaches 3.13 of an H100's 3.35 TB/s.
constexpr double kMemoryEfficiency = 0.934;

double overlapped(std::initializer_list<double> times) { return bottleneck<2>(times); }

/// Multicast saves power, and in prefill power sets the clock. That shows only once the clock has
/// settled, and so not in the short runs that the costs are fitted to.
double clock_gained(const Launch& launch) {
  constexpr double kIfAllIsShared = 0.04;
  const KernelShape& shape = launch.shape();
  if (launch.sharers() == 1 || !shape.is_large()) return 0;
  const double tokens = 1.0 * shape.tokens * shape.token_row_bytes() / stage_bytes(shape);
  return kIfAllIsShared * (launch.multicast == Multicast::tokens ? tokens : 1 - tokens);
}

/// A launch's work, with each expert's share as a dense problem.
struct Work {
  Work(const Request& request, const Launch& launch)
      : shape(launch.shape()),
        experts(std::clamp(request.experts, 1, request.m)),
        rows(ceil_div(request.m, experts)),
        token_tiles(ceil_div(rows, shape.tokens)),
        split(shape.splits() ? launch.split : 1),
        jobs(launch.grid.paired_tiles(launch.multicast) * split) {
    if (!request.is_grouped()) return;
    jobs = 1.0 * experts * token_tiles * launch.grid.channel_tiles;
    if (rows > kNarrowTokens.back()) return;
    shape.tokens = *std::ranges::lower_bound(kNarrowTokens, rows);
    shape.swapped = true;
  }

  KernelShape shape;
  int experts;
  int rows;
  int token_tiles;
  int split;
  double jobs;  ///< Tiles, or parts of them.
};

/// A stage's cycles.
struct StageCycles {
  double busy;   ///< How long it occupies its SM.
  double alone;  ///< How long it takes if no other block fills its gaps.
};

StageCycles stage_cycles(const Request& request, const Work& work, const Costs& costs) {
  const KernelShape& shape = work.shape;
  const double mmas = 1.0 * shape.rows() / kMmaRows * shape.token_row_bytes() / kMmaBytes;
  const double tensor = mmas * shape.cols() / 2;
  // What wgmma reads from shared memory and what TMA writes there take turns at its banks.
  const double read = mmas * (shape.cols() + (shape.decodes() ? 0 : kMmaRows)) * kMmaBytes;

  const int steps = shape.promotes() ? shape.depth / shape.k_per_scale : 1;
  // A scale for each channel takes a multiplication for each sum, besides its FMA.
  const int each_sum =
      shape.promotes() ? steps * (shape.channels_per_scale == 1 && !shape.decodes() ? 2 : 1) : 0;
  const int scaling = request.scales_once() ? 0 : shape.operands.description().slots_to_scale;
  const int each_eight = shape.decodes() ? shape.operands.decode_slots() + scaling : 0;
  const double instructions =
      shape.channels * (shape.tokens * each_sum + shape.depth / 8.0 * each_eight) / kLanes;
  const bool shares_ports = shape.decodes() && shape.consumers() > 1;
  const double issuing =
      instructions * costs.instruction_cycles + (shares_ports ? costs.port_share * tensor : 0);

  const bool takes_turns = shape.promotes() && !shape.overlaps();
  return {.busy = overlapped({tensor, (read + stage_bytes(shape)) / kBankBytes, issuing}),
          .alone = (issuing + (takes_turns ? tensor : 0)) / shape.consumers() +
                   steps * costs.step_cycles};
}

struct Traffic {
  double memory;
  double l2;
};

Traffic traffic_microseconds(const Request& request, const Launch& launch, const Work& work,
                             const Costs& costs) {
  const KernelShape& shape = work.shape;
  const double scale_bytes = 4.0 / request.block_rows / request.block_cols;
  const double weights = 1.0 * work.experts * request.n * request.k *
                         (1.0 * shape.weight_row_bytes() / shape.depth + scale_bytes +
                          1.0 * request.records.group_bytes / records::kRows / records::kCols);
  const double tokens = 1.0 * request.m * request.k * shape.operands.token_bytes();
  const double results = 2.0 * request.m * request.n;
  const bool rereads = work.token_tiles > 1 && launch.multicast != Multicast::weights;
  const Target& target = request.target;
  return {.memory = (weights * (rereads ? 1 + costs.reread_share : 1) + tokens + results) /
                    (target.memory_bytes * kMemoryEfficiency),
          .l2 = (tokens * launch.grid.channel_tiles + weights * work.token_tiles) /
                (target.sm_count * costs.l2_bytes_per_cycle * target.clock_mhz)};
}

}  // namespace

double predict_microseconds(const Request& request, const Launch& launch, const Costs& costs) {
  const Work work(request, launch);
  const KernelShape& shape = work.shape;
  const double clock = request.target.clock_mhz;

  // The busiest SM's jobs. Blocks that split K run side by side, in as many waves as it takes.
  const double jobs =
      std::ceil(work.jobs / std::min(launch.blocks, reachable_sms(request, launch.cluster())));
  const int room = std::min(launch.shape().max_resident(),
                            kSharedBytesPerSm / (launch.layout().bytes + kReservedBytesPerBlock));
  const double resident = shape.splits() ? std::min<double>(jobs, room) : 1;
  const double waves = std::ceil(jobs / resident);

  const StageCycles stage = stage_cycles(request, work, costs);
  const double multiplying = ceil_div(launch.grid.k_blocks, work.split) *
                             overlapped({jobs * stage.busy, waves * stage.alone});
  const double results = jobs * shape.tokens * shape.channels / work.split;
  const double refilling = shape.splits() ? (waves - 1) * costs.wave_microseconds : 0;
  const double computing = (multiplying + results / kLanes * costs.result_cycles) /
                               (clock * (1 + clock_gained(launch))) +
                           refilling;

  const double sending =
      results * (work.split - 1) * sizeof(float) / costs.peer_bytes_per_cycle / clock;
  const auto [memory, l2] = traffic_microseconds(request, launch, work, costs);
  const double unevenness = jobs * std::min<double>(work.jobs, request.sms) / work.jobs - 1;
  // A pair that shares its weights makes up for its start by asking memory only once.
  const bool waits_for_peers = launch.cluster() > 1 && launch.multicast != Multicast::weights;
  return costs.launch_microseconds + (resident >= room ? costs.blocking_microseconds : 0) +
         (waits_for_peers ? costs.cluster_microseconds : 0) +
         (shape.splits() ? sending : costs.schedule_microseconds) +
         overlapped({computing, memory * (1 + costs.idle_share * unevenness), l2});
}

}  // namespace octavo::plan::sm90

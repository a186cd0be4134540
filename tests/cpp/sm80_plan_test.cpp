// Walks the sm80 back end's plans as the GPU would.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <random>
#include <set>
#include <variant>
#include <vector>

#include "four_bit_problems.hpp"
#include "plan/plan.hpp"
#include "plan/sm80/cost_model.hpp"
#include "plan/work_index.hpp"

namespace octavo::plan::sm80 {
namespace {

constexpr Target kA100{Backend::sm80, 108, 164 * 1024, 2.039e6F, 1410};
constexpr Target kL40{Backend::sm80, 142, 100 * 1024, 0.864e6F, 2490};
constexpr format::Operands kFp8{Format::fp8, DType::fp8};
constexpr format::Operands kFp8ByBf16{Format::fp8, DType::bf16};

Request request_for(int m, int n, int k, const Block& block = {128, 128},
                    const format::Operands& operands = kFp8, const Target& target = kA100) {
  return Request::of(Problem::of_shape(m, n, k, block, operands), target);
}

Launch best_launch(const Request& request) { return std::get<Launch>(best_plan(request).launch); }

/// Calls `visit` on a seeded sample of requests with no obstacle, for each kernel's operands.
void for_each_request(auto visit) {
  constexpr std::array<Block, 9> kBlocks = {{{128, 128},
                                             {1, 128},
                                             {64, 64},
                                             {32, 32},
                                             {256, 512},
                                             {48, 96},
                                             {1, 16},
                                             {1, kMaxExtent},
                                             {kMaxExtent, kMaxExtent}}};
  std::mt19937 random(3);
  const auto up_to = [&](int bits) {
    return 1 + static_cast<int>(random() % (2U << random() % bits));
  };
  for (int trial = 0; trial < 8 * kKernelCount && !testing::Test::HasFailure(); ++trial) {
    const Kernel& kernel = kKernels.at(trial % kKernelCount);
    const int m = up_to(12);
    const int n = up_to(11);
    const int k = 16 * up_to(10);
    const auto [rows, cols] = kBlocks.at(random() % kBlocks.size());
    const Block block{std::min<std::int64_t>(rows, n),
                      kernel.scaling == Scaling::epilogue ? k : std::min<std::int64_t>(cols, k)};
    const format::Operands& operands = kernel.operands;
    Problem problem = operands.description().has_records
                          ? four_bit_problem(m, n, k, draw_format(operands, random), operands)
                          : Problem::of_shape(m, n, k, block, operands);
    problem.batch_invariant = random() % 4 == 0;
    problem.max_sms = random() % 3 == 0 ? up_to(7) : 0;
    problem.b.is_stack =
        kernel.work == Work::grouped || (kernel.work == Work::either && random() % 2 == 0);
    problem.b.experts = problem.b.is_stack ? up_to(8) : 1;
    Target target = random() % 2 == 0 ? kA100 : kL40;
    if (random() % 2 == 0) target.sm_count = up_to(7);
    SCOPED_TRACE(testing::Message() << m << " x " << n << " x " << k);
    if (const Request request = Request::of(problem, target); request.obstacle == nullptr) {
      visit(request);
    }
  }
}

void check_fit(const Request& request, const Choice& choice, int blocks) {
  const Kernel& kernel = choice.shape();
  const Layout layout = choice.layout();
  EXPECT_LE(choice.shared_bytes(), request.target.shared_bytes - kReservedBytesPerBlock);
  EXPECT_LE(choice.warps() * kWarpSize * kernel.registers(), 64 * 1024);
  EXPECT_TRUE(layout.in_flight >= 1 && layout.in_flight <= kernel.most_in_flight());
  // The swizzle works on whole addresses.
  EXPECT_EQ((layout.ring_offset | layout.stage_bytes | layout.weight_bytes) % kBankBytes, 0);
  EXPECT_GE(layout.scheduler_offset, layout.ring_offset + layout.ring_bytes);
  EXPECT_EQ(layout.scheduler_offset % 16, 0);
  if (request.operands.description().has_records) {
    EXPECT_GE(layout.weight_bytes, kWarpChannels / records::kRows * request.records.bytes());
    EXPECT_EQ(layout.stage_scales, 0);  // Or the epilogue would leave out the channels' scales.
  }
  // The slice's warps load every token, in the turns that were compiled.
  EXPECT_GE(layout.turns * choice.slice_warps, kernel.fragments());
  EXPECT_LE(layout.turns, kernel.turns(kernel.least_slice_warps()));
  EXPECT_GT(blocks, 0);
  EXPECT_TRUE(!request.capped || (blocks <= request.sms && choice.resident_blocks(request) == 1));
}

void check_arithmetic(const Request& request, const Choice& choice) {
  const Kernel& kernel = choice.shape();
  EXPECT_EQ(kernel.operands, request.operands);
  EXPECT_NE(kernel.work, request.is_grouped() ? Work::dense : Work::grouped);
  EXPECT_LE(choice.split, ceil_div(request.k, kernel.depth()));
  EXPECT_THAT(choice.stage_scales(), testing::AnyOf(0, 1, 2, 4));
  // One scale serves each share of a stage, or else all of K.
  const int scales = choice.stage_scales();
  const int share = scales == 0 ? request.k : kernel.depth() / scales;
  EXPECT_TRUE(request.values_share_scale(share));
  EXPECT_TRUE(request.channels_share_scale(kernel.channels_per_scale));
}

/// Counts the visits to each token of each tile of channels.
class Visits {
 public:
  explicit Visits(const TileGrid& grid)
      : grid_(grid), counts_(static_cast<std::size_t>(grid.m) * grid.channel_tiles) {}

  void add(const Tile& tile) {
    ASSERT_TRUE(tile.first_block == 0 && tile.end_block == grid_.k_blocks);
    const int column = (tile.first_channel - grid_.first_channel) / grid_.tile_channels;
    for (int row = 0; row < tile.tokens; ++row)
      ++counts_.at(column * grid_.m + tile.first_token + row);
  }

  bool are_all_one() const { return std::ranges::count(counts_, 1) == std::ssize(counts_); }

 private:
  TileGrid grid_;
  std::vector<int> counts_;
};

void check_coverage(const TileGrid& grid, int blocks) {
  Visits visits(grid);
  const PersistentSchedule schedule(grid, Multicast::none, blocks);
  for (int unit = 0; unit < schedule.units(); ++unit) visits.add(schedule.tile(unit));
  EXPECT_TRUE(visits.are_all_one());
}

void check_coverage(const Request& request, const Launch& launch) {
  const Tail& tail = launch.tail;
  const int tail_start = request.n - tail.channels;
  check_coverage(launch.choice.grid(request.m, tail_start, request.k), launch.blocks);
  if (tail.channels == 0) return;
  EXPECT_EQ(tail_start % launch.choice.channels(), 0);  // Or both would write some channels.
  check_coverage(tail.choice.grid(request.m, request.n, request.k, tail_start), tail.blocks);
}

TEST(Sm80Planner, OffersOnlyPlansThatFitTheGpuAndCoverTheProblem) {
  std::set<int> kernels;
  for_each_request([&](const Request& request) {
    const std::vector<Launch> launches = launches_for(request);
    ASSERT_FALSE(launches.empty());
    for (const Launch& launch : launches) {
      SCOPED_TRACE(describe(launch));
      kernels.insert(launch.choice.kernel);
      EXPECT_EQ(launch.grouped, request.is_grouped());
      EXPECT_TRUE(std::isnormal(launch.microseconds));
      check_fit(request, launch.choice, launch.blocks);
      check_arithmetic(request, launch.choice);
      if (launch.tail.channels == 0) continue;
      check_fit(request, launch.tail.choice, launch.tail.blocks);
      check_arithmetic(request, launch.tail.choice);
      check_coverage(request, launch);
    }
    if (!request.is_grouped()) check_coverage(request, best_launch(request));
  });
  EXPECT_EQ(std::ssize(kernels), kKernelCount);
}

TEST(Sm80Planner, AddsFloatsInOneOrderUnderBatchInvariant) {
  for_each_request([](Request request) {
    if (request.operands.has_exact_sums()) return;
    request.batch_invariant = true;
    const Choice chosen = best_launch(request).choice;
    request.m = 7 * request.m + 1;
    for (const Launch& launch : launches_for(request)) {
      const Choice& other = launch.choice;
      EXPECT_TRUE(other.split == 1 && other.stage_scales() == chosen.stage_scales() &&
                  other.shape().mainloop == chosen.shape().mainloop &&
                  other.shape().scaling == chosen.shape().scaling)
          << describe(launch);
    }
  });
}

TEST(Sm80Planner, TakesATailOnlyWhereAWaveWouldBeMostlyEmpty) {
  const auto tail_of = [](int n) {
    return best_launch(request_for(36 * 128, n, 8192)).tail.channels;
  };
  EXPECT_EQ(tail_of(6 * 256), 0);
  EXPECT_EQ(tail_of(6 * 256 + 40), 40);
  EXPECT_EQ(tail_of(9 * 256 - 40), 0);
}

TEST(Sm80Planner, LeavesAChannelsOnlyScaleToTheEpilogue) {
  for (const auto& operands : {kFp8, kFp8ByBf16}) {
    const Launch launch = best_launch(request_for(2048, 4096, 4096, {1, 4096}, operands));
    EXPECT_THAT(describe(launch), testing::HasSubstr("scales=epilogue"));
  }
}

TEST(Sm80Planner, PromotesOnlyWhereAScaleSpansAStage) {
  const auto deepest = [](int block_cols) {
    int depth = 0;
    for (const Launch& launch :
         launches_for(request_for(64, 4096, 4096, {1, block_cols}, kFp8ByBf16))) {
      const Kernel& kernel = launch.choice.shape();
      if (kernel.mainloop == Mainloop::promoting) depth = std::max(depth, kernel.depth());
    }
    return depth;
  };
  EXPECT_EQ(deepest(32), 0);
  EXPECT_EQ(deepest(192), 64);
  EXPECT_EQ(deepest(256), 128);
  EXPECT_EQ(deepest(4096), 0);
}

TEST(Sm80Planner, KeepsRunningSumsWithinTheBoundOnTheError) {
  for (const Launch& launch : launches_for(request_for(256, 256, 1 << 16, {256, 1 << 16}))) {
    EXPECT_EQ(launch.choice.shape().scaling, Scaling::partial_sums) << describe(launch);
  }
  EXPECT_TRUE(launches_for(request_for(256, 256, 1 << 18, {128, 128}, kFp8ByBf16)).empty());
}

TEST(Sm80Planner, HandlesTheLargestExtents) {
  constexpr int kHuge = kMaxExtent - 2047;
  for (const Request& request :
       {request_for(kHuge, 1, 16), request_for(1, kHuge, 16), request_for(1, 1, kHuge),
        request_for(kHuge, 1, 16, {1, 16}, kFp8ByBf16),
        request_for(1, kHuge, 16, {1, 16}, kFp8ByBf16)}) {
    EXPECT_GT(best_launch(request).blocks, 0);
  }
}

TEST(Sm80CostModel, FollowsTheBandwidthForOneTokenAndTheClockForMany) {
  const auto speed_up = [](int m, float Target::* what) {
    Request request = request_for(m, 16384, 16384, {128, 128}, kFp8ByBf16, kL40);
    const float before = best_launch(request).microseconds;
    request.target.*what *= 1.25F;
    return before / best_launch(request).microseconds;
  };
  EXPECT_NEAR(speed_up(1, &Target::memory_bytes), 1.25, 0.03);
  EXPECT_NEAR(speed_up(1, &Target::clock_mhz), 1, 0.03);
  EXPECT_NEAR(speed_up(4096, &Target::memory_bytes), 1, 0.03);
  EXPECT_NEAR(speed_up(4096, &Target::clock_mhz), 1.25, 0.03);
}

TEST(Sm80CostModel, CountsTheQuantiser) {
  for (const int experts : {0, 8}) {
    Request request = request_for(64, 4096, 4096);
    request.experts = experts;
    const float alone = best_launch(request).microseconds;
    request.awaits_quantizer = true;
    EXPECT_GT(best_launch(request).microseconds, alone + Costs{}.launch_microseconds);
  }
}

/// The grouped kernels keep only a bookmark between their tiles.
TEST(Sm80Scheduler, FindsEveryUnitFromTheLastOnesBookmark) {
  constexpr int kBlocks = 3;
  const std::vector<std::int64_t> ends = {0, 5, 5, 5, 300, 301, 301, 700, 700};
  const GroupTable table(
      {Groups::Layout::offsets, {ends.data(), DType::int64, 1, std::ssize(ends)}},
      static_cast<int>(ends.size()), 700);
  const auto schedule = GroupedSchedule::of(table, 96, 700, 200, 512, 64);
  Visits visits(TileGrid::of(kGroupedTokens, 96, 700, 200, 512, 64));
  for (int block = 0; block < kBlocks; ++block) {
    Bookmark bookmark;
    for (int unit = block;; unit += kBlocks) {
      UnitCursor<OneLane, List::all> cursor(schedule, bookmark);
      if (!cursor.seek(unit)) break;
      bookmark = cursor.bookmark();
      visits.add(schedule.tile<OneLane>(cursor.place_of(unit), 0));
    }
  }
  EXPECT_TRUE(visits.are_all_one());
}

}  // namespace
}  // namespace octavo::plan::sm80

// Walks every block of every dense sm90 launch, as the GPU would.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <ranges>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "four_bit_problems.hpp"
#include "plan/plan.hpp"

namespace octavo::plan::sm90 {
namespace {

using testing::HasSubstr;

constexpr format::Operands kFp8{Format::fp8, DType::fp8};
constexpr format::Operands kW4A8{Format::qserve, DType::int8};

Problem problem_for(int m, int n, int k, const format::Operands& operands = kFp8,
                    const Block& block = {128, 128}) {
  const Block whole_rows{1, k};
  return Problem::of_shape(m, n, k, operands.has_exact_sums() ? whole_rows : block, operands);
}

Launch best_launch(const Problem& problem, const Target& target = kH100) {
  return std::get<Launch>(best_plan(problem, target).launch);
}

/// Calls `visit` on a seeded sample of requests with no obstacle, for each kernel's operands.
void for_each_request(auto visit) {
  constexpr std::array<Block, 7> kBlocks = {
      {{128, 128}, {1, 128}, {64, 64}, {32, 32}, {32, 128}, {256, 512}, {1, kMaxExtent}}};
  std::mt19937 random(3);
  const auto up_to = [&](int bits) {
    return 1 + static_cast<int>(random() % (2U << random() % bits));
  };
  for (int trial = 0; trial < 6 * kKernelCount && !testing::Test::HasFailure(); ++trial) {
    const KernelShape& shape = kKernels.at(trial % kKernelCount);
    const int m = shape.quantizes ? 1 : up_to(13);
    const int n = up_to(11);
    const int k = 16 * up_to(10);
    const auto [rows, cols] = kBlocks.at(shape.quantizes ? 0 : random() % kBlocks.size());
    Problem problem =
        problem_for(m, n, k, shape.operands,
                    {std::min<std::int64_t>(rows, n), std::min<std::int64_t>(cols, k)});
    if (shape.has_records()) {
      problem = four_bit_problem(m, n, k, draw_format(shape.operands, random), shape.operands);
    }
    if (shape.quantizes) problem.a.source = {nullptr, DType::bf16, m, k};
    problem.batch_invariant = random() % 4 == 0;
    problem.max_sms = random() % 3 == 0 ? up_to(7) : 0;
    Target target = kH100;
    if (random() % 2 == 0) {  // A partition, whose larger clusters may not fit at all.
      target.sm_count = up_to(7);
      for (int size = 1; size <= kMaxCluster; ++size) {
        target.clusters.at(size - 1) = target.sm_count / (size <= 2 ? size : size + 1);
      }
    }
    SCOPED_TRACE(testing::Message() << m << " x " << n << " x " << k);
    visit(Request::of(problem, target));
  }
}

using Tiles = std::vector<Tile>;

std::vector<Tiles> tiles_of_each_block(const Launch& launch) {
  std::vector<Tiles> blocks(launch.blocks);
  for (int block = 0; block < launch.blocks; ++block) {
    const auto add = [&](const Tile& tile) { blocks[block].push_back(tile); };
    if (launch.shape().splits()) {
      SplitKSchedule(launch.grid, launch.split).for_each_tile(block, launch.blocks, add);
    } else {
      PersistentSchedule(launch.grid, launch.multicast, launch.blocks)
          .for_each_tile(block, launch.blocks, add);
    }
  }
  return blocks;
}

void check_coverage(const TileGrid& grid, int n, const std::vector<Tiles>& blocks) {
  // Blocks of a split come in rank order, so each tile's K ranges must follow on from each other.
  std::vector<int> reached(static_cast<std::size_t>(grid.token_tiles) * grid.channel_tiles);
  for (const Tiles& tiles : blocks) {
    ASSERT_FALSE(tiles.empty());
    for (const Tile& tile : tiles) {
      ASSERT_LT(tile.first_block, tile.end_block);
      ASSERT_TRUE(!tile.is_last || &tile == &tiles.back());
      ASSERT_EQ(tile.tokens, std::clamp(grid.m - tile.first_token, 0, grid.tile_tokens));
      if (tile.tokens == 0 || tile.first_channel >= n) continue;
      int& k = reached.at(tile.first_token / grid.tile_tokens * grid.channel_tiles +
                          (tile.first_channel - grid.first_channel) / grid.tile_channels);
      ASSERT_EQ(tile.first_block, k);
      k = tile.end_block;
    }
  }
  ASSERT_THAT(reached, testing::Each(grid.k_blocks));
}

/// Peers that took different steps, or disagreed about what they share, would hang.
void check_clusters(const Launch& launch, const std::vector<Tiles>& blocks) {
  ASSERT_EQ(blocks.size() % launch.cluster(), 0U);
  for (std::size_t block = 0; block < blocks.size(); ++block) {
    const Tiles& tiles = blocks[block];
    const Tiles& leader = blocks[block - block % launch.cluster()];
    ASSERT_EQ(tiles.size(), leader.size());
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      ASSERT_TRUE(launch.multicast == Multicast::weights ||
                  tiles[i].first_token == leader[i].first_token);
      ASSERT_TRUE(launch.multicast == Multicast::tokens ||
                  tiles[i].first_channel == leader[i].first_channel);
    }
  }
}

TEST(Sm90Schedule, VisitsEachTileAndEachBlockOfKOnce) {
  for_each_request([](const Request& request) {
    for (const Launch& launch : launches_for(request)) {
      SCOPED_TRACE(describe(launch));
      const std::vector<Tiles> blocks = tiles_of_each_block(launch);
      check_coverage(launch.grid, request.n, blocks);
      check_clusters(launch, blocks);
    }
  });
}

TEST(Sm90Layout, HasASlotForAllThatTheRingRefersTo) {
  for (const KernelShape& shape : kKernels) {
    for (int k_blocks = 1; k_blocks <= 20; ++k_blocks) {
      // A block that splits K has only one tile.
      const int tile = shape.splits() ? 1000 : k_blocks;
      const auto starts_slot = [&](int stage) {
        return stage % tile % stages_per_slot(shape) == 0;
      };
      for (int stages = 2; stages <= 16; ++stages) {
        std::ptrdiff_t most = 0;
        for (int first = 0; first < 20; ++first) {
          const auto later = std::views::iota(first + 1, first + stages);
          most = std::max(most, 1 + std::ranges::count_if(later, starts_slot));
        }
        ASSERT_EQ(slot_count(shape, stages, k_blocks), most) << shape.tokens << ' ' << k_blocks;
      }
    }
  }
}

void check_layout(const Launch& launch) {
  const SharedLayout layout = launch.layout();
  EXPECT_LE(layout.bytes, kMaxSharedBytes);
  EXPECT_GE(layout.stages, 2);
  EXPECT_EQ((layout.stage_bytes | layout.staging_offset) % 1024, 0);
  const KernelShape& shape = launch.shape();
  EXPECT_GE(layout.stage_bytes, shape.tokens * shape.token_row_bytes() +
                                    shape.channels * shape.weight_row_bytes() +
                                    shape.channels / records::kRows * launch.records.group_bytes);
  EXPECT_EQ(layout.slots_offset % 256, 0);
  EXPECT_EQ((layout.inbox_offset | layout.barriers_offset | layout.factors_offset) % 16, 0);
}

TEST(Sm90Planner, OffersOnlyLaunchesThatFitAndObeyTheOptions) {
  std::set<int> kernels;
  for_each_request([&](const Request& request) {
    const std::vector<Launch> launches = launches_for(request);
    ASSERT_FALSE(launches.empty());
    for (const Launch& launch : launches) {
      SCOPED_TRACE(describe(launch));
      kernels.insert(launch.kernel);
      check_layout(launch);
      EXPECT_GT(request.target.clusters.at(launch.cluster() - 1), 0);
      EXPECT_TRUE(!request.capped || launch.blocks <= request.sms);
      EXPECT_TRUE(request.may_split() || launch.split * launch.shape().slices == 1);
      // Records' scales join the weights, so there the sums' order does not depend on the step.
      EXPECT_TRUE(launch.shape().k_per_scale == launches.front().shape().k_per_scale ||
                  (launch.shape().has_records() && !launch.shape().promotes()));
      EXPECT_TRUE(std::isnormal(launch.microseconds));
    }
  });
  const auto is_dense = [](const KernelShape& shape) { return shape.family != Family::grouped; };
  EXPECT_EQ(std::ssize(kernels), std::ranges::count_if(kKernels, is_dense));
}

TEST(Planner, ChoosesTheCheapestPlanWhetherRememberedOrNot) {
  for_each_request([](const Request& request) {
    const Plan cheapest = std::ranges::min(all_plans(request), {}, &Plan::microseconds);
    EXPECT_EQ(describe(best_plan(request)), describe(cheapest));
    EXPECT_EQ(describe(best_plan(request)), describe(cheapest));
    EXPECT_EQ(cheapest.overlaps, !request.capped);
  });
}

TEST(Sm90Planner, PairsLargeTilesInLongRuns) {
  const Launch launch = best_launch(problem_for(8192, 8192, 8192));
  EXPECT_TRUE(launch.shape().is_large());
  EXPECT_EQ(launch.cluster(), 2);
  EXPECT_EQ(launch.layout().buffers, subtile_count(launch.shape()));
}

bool can_quantize(const ConstMatrix& x, int n, const format::Operands& operands = kFp8) {
  Problem problem = problem_for(static_cast<int>(x.rows), n, static_cast<int>(x.cols), operands);
  problem.a.source = x;
  return std::ranges::any_of(launches_for(Request::of(problem, kH100)), &Launch::quantizes);
}

TEST(Sm90Planner, LetsAMatmulQuantiseOnlyWhatItCan) {
  EXPECT_TRUE(can_quantize({nullptr, DType::bf16, 1, 4096}, 4096));
  EXPECT_TRUE(can_quantize({nullptr, DType::fp16, 1, 272}, 9000));
  EXPECT_FALSE(can_quantize({nullptr, DType::bf16, 2, 4096}, 4096));
  EXPECT_FALSE(can_quantize({nullptr, DType::fp32, 1, 4096}, 4096));
  EXPECT_FALSE(can_quantize({nullptr, DType::bf16, 1, 4096, 8192, 2}, 4096));
  // Its ring has four stages, so a pass would wait for one that the mainloop holds.
  EXPECT_FALSE(can_quantize({nullptr, DType::bf16, 1, 4096}, 28672));
}

TEST(Sm90Planner, LetsAMatmulQuantiseOnlyTheRowsThatItsRingHolds) {
  const auto can = [](int n, int k) {
    return can_quantize({nullptr, DType::bf16, 1, k}, n, kW4A8);
  };
  EXPECT_TRUE(can(4096, 14336));
  EXPECT_TRUE(can(128256, 4096));  // Four stages of eight rows, for 32 steps.
  EXPECT_FALSE(can(128256, 4096 + 128));
}

TEST(Sm90CostModel, FollowsTheDeviceAtHand) {
  const auto slowdown = [](int m, auto change) {
    Target target = kH100;
    change(target);
    const Problem problem = problem_for(m, 8192, 8192);
    return best_launch(problem, target).microseconds / best_launch(problem).microseconds;
  };
  const auto half_the_bandwidth = [](Target& target) { target.memory_bytes /= 2; };
  const auto half_the_clock = [](Target& target) { target.clock_mhz /= 2; };
  EXPECT_GT(slowdown(1, half_the_bandwidth), 1.8);
  EXPECT_LT(slowdown(8192, half_the_bandwidth), 1.1);
  EXPECT_GT(slowdown(8192, half_the_clock), 1.8);

  Target no_clusters = kH100;
  no_clusters.clusters = {kH100.sm_count};
  EXPECT_GT(best_launch(problem_for(1, 512, 16384)).cluster(), 1);
  EXPECT_EQ(best_launch(problem_for(1, 512, 16384), no_clusters).cluster(), 1);
}

TEST(Planner, SaysWhyItTakesTheSlowPath) {
  const auto plan_of = [](const Problem& problem) { return describe(best_plan(problem, kH100)); };
  EXPECT_THAT(plan_of(Problem::of_shape(4, 64, 300)), HasSubstr("rows of a"));
  EXPECT_THAT(plan_of(Problem::of_shape(4, 64, 256, {8, 8})), HasSubstr("multiple of 32"));
  EXPECT_THAT(plan_of(Problem::of_shape(kMaxExtent, kMaxExtent, 16)), HasSubstr("too large"));
}

TEST(Planner, TakesAnSm80KernelForWhatNoSm90KernelMultiplies) {
  const Problem problem = problem_for(4, 64, 256, {Format::fp8, DType::bf16}, {1, 16});
  EXPECT_THAT(describe(best_plan(problem, kH100)), testing::StartsWith("sm80"));
}

TEST(Sm90Planner, MultipliesRecordsByFp8OnlyWhereOneScaleServesEach) {
  const auto is_offered = [](Format codes, const FourBitFormat& format) {
    const Problem problem = four_bit_problem(256, 512, 1024, format, {codes, DType::fp8});
    return !launches_for(Request::of(problem, kH100)).empty();
  };
  EXPECT_TRUE(is_offered(Format::uint4, FourBitFormat::int4(128, DType::fp16, true)));
  EXPECT_FALSE(is_offered(Format::uint4, FourBitFormat::int4(64, DType::fp16, true)));
  EXPECT_FALSE(is_offered(Format::e2m1, FourBitFormat::nvfp4()));
  FourBitFormat mxfp4 = FourBitFormat::mxfp4();
  EXPECT_FALSE(is_offered(Format::e2m1, mxfp4));
  mxfp4.has_close_scales = true;
  EXPECT_TRUE(is_offered(Format::e2m1, mxfp4));
}

TEST(Sm90Planner, LeavesNoRoomToDealALongLaunchOfRecordsUnevenly) {
  const Problem problem =
      four_bit_problem(1, 16384, 4096, FourBitFormat::nvfp4(), {Format::e2m1, DType::bf16});
  const std::vector<Launch> launches = launches_for(Request::of(problem, kH100));
  const auto launch = std::ranges::find_if(
      launches, [](const Launch& each) { return each.shape().tokens == 8 && each.split == 1; });
  ASSERT_NE(launch, launches.end());
  EXPECT_EQ(launch->blocks, 256);
  EXPECT_EQ(kSharedBytesPerSm / (launch->layout().bytes + kReservedBytesPerBlock), 2);
}

TEST(Sm90Planner, HandlesTheLargestExtents) {
  constexpr int kHuge = kMaxExtent - 2047;
  for (const auto& problem :
       {problem_for(kHuge, 1, 16), problem_for(1, kHuge, 16), problem_for(1, 1, kHuge)}) {
    EXPECT_GT(best_launch(problem).blocks, 0);
  }
}

}  // namespace
}  // namespace octavo::plan::sm90

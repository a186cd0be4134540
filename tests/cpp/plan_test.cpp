// Walks every block of every plan, as the GPU would.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <ranges>
#include <set>
#include <string>
#include <vector>

#include "plan/cost_model.hpp"
#include "plan/matmul_plan.hpp"
#include "plan/sm80/choices.hpp"

namespace octavo::plan {
namespace {

constexpr std::array<Block, 6> kBlocks = {
    {{128, 128}, {1, 128}, {64, 64}, {32, 32}, {32, 128}, {256, 512}}};

/// Calls `visit(request, max_sms)` on a seeded sample of problems with no obstacle, in each
/// format.
template <class Visit>
void for_each_problem(Visit visit, Backend backend = Backend::sm90) {
  std::mt19937 random(3);
  const auto up_to = [&](int bits) {
    return 1 + static_cast<int>(random() % (2U << random() % bits));
  };
  for (int trial = 0; trial < 300; ++trial) {
    MatmulProblem problem = MatmulProblem::of_shape(up_to(13), up_to(11), 16LL * up_to(10),
                                                    kBlocks.at(trial % kBlocks.size()));
    problem.batch_invariant = random() % 4 == 0;
    problem.max_sms = random() % 3 == 0 ? up_to(7) : 0;
    SCOPED_TRACE(testing::Message() << problem.m() << " x " << problem.n() << " x " << problem.k());
    const Target target{backend, trial % 2 == 0 ? 132 : 1 + up_to(7),
                        (100 + trial % 3 * 64) * 1024};
    visit(Request::of(problem, target), problem.max_sms);
    W4A8Problem w4a8 = W4A8Problem::of_shape(problem.m(), problem.n(), problem.k());
    w4a8.max_sms = problem.max_sms;
    visit(Request::of(w4a8, target), problem.max_sms);
  }
}

using Tiles = std::vector<Tile>;

std::vector<Tiles> tiles_of_each_block(const TileGrid& grid, const MatmulPlan& plan) {
  std::vector<Tiles> blocks(plan.blocks);
  for (int block = 0; block < plan.blocks; ++block) {
    if (plan.backend == Backend::sm90 && plan.choice.shape().splits()) {
      blocks[block] = {SplitKSchedule(grid, plan.choice.split).tile(block)};
    } else {
      PersistentSchedule(grid, plan.choice.multicast, plan.blocks)
          .for_each_tile(block, plan.blocks,
                         [&](const Tile& tile) { blocks[block].push_back(tile); });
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
void check_clusters(const Choice& choice, const std::vector<Tiles>& blocks) {
  ASSERT_EQ(blocks.size() % choice.cluster(), 0U);
  for (std::size_t block = 0; block < blocks.size(); ++block) {
    const Tiles& tiles = blocks[block];
    const Tiles& leader = blocks[block - block % choice.cluster()];
    ASSERT_EQ(tiles.size(), leader.size());
    for (std::size_t i = 0; i < tiles.size(); ++i) {
      ASSERT_TRUE(choice.multicast == Multicast::weights ||
                  tiles[i].first_token == leader[i].first_token);
      ASSERT_TRUE(choice.multicast == Multicast::tokens ||
                  tiles[i].first_channel == leader[i].first_channel);
    }
  }
}

TEST(Schedule, VisitsEachTileAndEachBlockOfKOnce) {
  for_each_problem([](const Request& request, int /*max_sms*/) {
    for (const MatmulPlan& plan : all_plans(request)) {
      SCOPED_TRACE(describe(plan));
      const auto grid = TileGrid::of(plan.choice.shape(), request.m, request.n, request.k);
      const std::vector<Tiles> blocks = tiles_of_each_block(grid, plan);
      check_coverage(grid, request.n, blocks);
      check_clusters(plan.choice, blocks);
    }
  });
}

TEST(Layout, HasASlotForAllThatTheRingAndOneMoreStageReferTo) {
  for (const KernelShape& shape : kKernels) {
    if (shape.swapped()) continue;
    for (int k_blocks = 1; k_blocks <= 20; ++k_blocks) {
      const auto starts_slot = [&](int stage) {
        return stage % k_blocks % stages_per_slot(shape) == 0;
      };
      for (int stages = 2; stages <= 16; ++stages) {
        std::ptrdiff_t most = 0;
        for (int first = 1; first <= k_blocks; ++first) {
          most = std::max(most, 1 + std::ranges::count_if(std::views::iota(first, first + stages),
                                                          starts_slot));
        }
        EXPECT_EQ(slot_count(shape, stages, k_blocks), most) << describe(shape) << k_blocks;
      }
    }
  }
}

TEST(Planner, OffersOnlyPlansThatFitAndObeyTheOptions) {
  std::set<int> kernels;
  for_each_problem([&](const Request& request, int max_sms) {
    const std::vector<MatmulPlan> plans = all_plans(request);
    ASSERT_FALSE(plans.empty());
    for (const MatmulPlan& plan : plans) {
      SCOPED_TRACE(describe(plan));
      ASSERT_TRUE(plan.backend == Backend::sm90 && plan.is_tuned());
      const SharedLayout layout = plan.choice.layout();
      kernels.insert(plan.choice.kernel);
      EXPECT_LE(layout.bytes, kMaxSharedBytes);
      EXPECT_GE(layout.stages, 2);
      EXPECT_EQ(layout.panels_offset % 1024, 0);
      EXPECT_EQ(layout.inbox_offset % 16, 0);
      EXPECT_EQ(layout.scales_offset % 256, 0);
      EXPECT_EQ(layout.barriers_offset % 8, 0);
      EXPECT_TRUE(!request.capped || (plan.blocks <= max_sms && !plan.overlaps));
      EXPECT_TRUE(!request.batch_invariant || plan.choice.split == 1);
      EXPECT_EQ(plan.choice.shape().k_per_scale, plans.front().choice.shape().k_per_scale);
      EXPECT_TRUE(std::isnormal(predict_microseconds(request, plan)));
    }
  });
  EXPECT_EQ(std::ssize(kernels), kKernelCount);
}

void check_sm80_launch(const Request& request, int max_sms, const sm80::Choice& choice,
                       int blocks) {
  const sm80::Layout layout = choice.layout();
  EXPECT_LE(choice.shared_bytes(), request.shared_bytes - 1024);
  EXPECT_LE(choice.warps() * kWarpSize * choice.shape().registers(), 64 * 1024);
  EXPECT_TRUE(layout.in_flight >= 1 && layout.in_flight <= choice.shape().most_in_flight());
  // The swizzle works on whole addresses.
  EXPECT_EQ((layout.ring_offset | layout.stage_bytes) % sm80::kBankBytes, 0);
  EXPECT_TRUE(!request.capped || (blocks <= max_sms && resident_blocks(request, choice) == 1));
  EXPECT_TRUE(!request.batch_invariant || choice.split == 1);
  EXPECT_TRUE(choice.shape().is_w4a8() ||
              blocks_hold(choice.shape().k_per_scale, request.block_cols, request.k));
  EXPECT_TRUE(blocks_hold(choice.shape().channels_per_scale, request.block_rows, request.n));
}

void check_sm80_coverage(const Request& request, const MatmulPlan& plan) {
  const int tail_start = request.n - plan.tail.channels;
  const TileGrid grid = sm80::grid_of(plan.sm80, request.m, tail_start, request.k);
  check_coverage(grid, tail_start, tiles_of_each_block(grid, plan));
  if (plan.tail.channels == 0) return;
  EXPECT_EQ(tail_start % grid.tile_channels, 0);  // Or both launches would write some channels.
  MatmulPlan second = plan;
  second.blocks = plan.tail.blocks;
  const auto tail = sm80::grid_of(plan.tail.choice, request.m, request.n, request.k, tail_start);
  check_coverage(tail, request.n, tiles_of_each_block(tail, second));
}

TEST(Sm80Planner, OffersOnlyPlansThatFitTheGpuAndCoverTheProblem) {
  std::set<int> kernels;
  for_each_problem(
      [&](const Request& request, int max_sms) {
        for (const MatmulPlan& plan : all_plans(request)) {
          SCOPED_TRACE(describe(plan));
          ASSERT_TRUE(plan.backend == Backend::sm80 && plan.is_tuned());
          check_sm80_launch(request, max_sms, plan.sm80, plan.blocks);
          if (plan.tail.channels > 0) {
            check_sm80_launch(request, max_sms, plan.tail.choice, plan.tail.blocks);
            check_sm80_coverage(request, plan);
          }
          kernels.insert(plan.sm80.kernel);
        }
        check_sm80_coverage(request, best_plan(request));
      },
      Backend::sm80);
  EXPECT_EQ(std::ssize(kernels), std::ranges::count(sm80::kKernels, false, &sm80::Kernel::grouped));
}

TEST(Sm80Planner, TakesATailOnlyWhereAWaveWouldBeMostlyEmpty) {
  const auto tail_of = [](int n) {
    const Target a100{Backend::sm80, 108, 164 * 1024};
    return best_plan(MatmulProblem::of_shape(36LL * 128, n, 8192), a100).tail.channels;
  };
  EXPECT_EQ(tail_of(6 * 256), 0);
  EXPECT_EQ(tail_of(6 * 256 + 40), 40);
  EXPECT_EQ(tail_of(9 * 256 - 40), 0);
}

TEST(Planner, ChoosesTheCheapestPlanWhetherRememberedOrNot) {
  for_each_problem([](const Request& request, int /*max_sms*/) {
    const auto cost = [&](const MatmulPlan& plan) { return predict_microseconds(request, plan); };
    const MatmulPlan cheapest = std::ranges::min(all_plans(request), {}, cost);
    const MatmulPlan best = best_plan(request);
    EXPECT_EQ(describe(best_plan(request)), describe(best));
    if (request.m == 1 && best.choice.kernel == quantizing_kernel(request.format)) {
      EXPECT_LE(cost(best), cost(cheapest) + 1);
    } else if (best.choice.shape().is_large() &&
               best.choice.cluster() > cheapest.choice.cluster()) {
      EXPECT_EQ(best.choice.kernel, cheapest.choice.kernel);
    } else {
      EXPECT_EQ(describe(best), describe(cheapest));
    }
  });
}

/// The other tests vouch only for those that are offered.
TEST(Planner, ChoosesAPlanThatItOffers) {
  for (int m = 200; m < 3000; m += 53) {
    for (const int n : {512, 1024, 1536, 3072, 7168}) {
      const Request request = Request::of(MatmulProblem::of_shape(m, n, 18432), kH100);
      const std::string best = describe(best_plan(request));
      EXPECT_TRUE(std::ranges::any_of(all_plans(request), [&](const MatmulPlan& plan) {
        return describe(plan) == best;
      })) << best;
    }
  }
}

TEST(Planner, PairsLargeTilesInLongRuns) {
  const Choice choice =
      best_plan(MatmulProblem::of_shape(8192, 8192, 8192, {128, 128}), kH100).choice;
  EXPECT_TRUE(choice.shape().is_large());
  EXPECT_EQ(choice.cluster(), 2);
  EXPECT_EQ(choice.layout().panels, panels_per_tile(choice.shape()));
}

TEST(Planner, LetsAMatmulQuantiseOnlyWhatItCan) {
  const auto can = [](const ConstMatrix& x, int n) {
    return can_quantize(best_plan(MatmulProblem::of_shape(x.rows, n, x.cols), kH100), x);
  };
  EXPECT_TRUE(can({nullptr, DType::bf16, 1, 4096}, 4096));
  EXPECT_TRUE(can({nullptr, DType::fp16, 1, 272}, 9000));
  EXPECT_FALSE(can({nullptr, DType::bf16, 2, 4096}, 4096));
  EXPECT_FALSE(can({nullptr, DType::fp32, 1, 4096}, 4096));
  EXPECT_FALSE(can({nullptr, DType::bf16, 1, 4096, 8192, 2}, 4096));
  // Its ring has four stages, so a pass would wait for one that the mainloop holds.
  EXPECT_FALSE(can({nullptr, DType::bf16, 1, 4096}, 28672));
}

TEST(Planner, LetsAW4A8MatmulQuantiseOnlyWhatItsRingHolds) {
  const auto can = [](int n, int k) {
    return can_quantize(best_plan(W4A8Problem::of_shape(1, n, k), kH100),
                        {nullptr, DType::bf16, 1, k});
  };
  EXPECT_TRUE(can(4096, 14336));
  EXPECT_TRUE(can(128256, 4096));  // Four stages of eight rows, for 32 steps.
  EXPECT_FALSE(can(128256, 4096 + 128));
}

/// On an H100, these many blocks of an SM each ran in one wave, or took two.
TEST(Planner, KnowsHowManyClustersFit) {
  const Request request = Request::of(W4A8Problem::of_shape(1, 1, 128), kH100);
  using Launches = std::initializer_list<std::pair<int, int>>;
  for (const auto& [split, blocks] : Launches{{2, 132}, {3, 108}, {5, 100}, {7, 84}, {8, 96}}) {
    EXPECT_GE(reachable_sms(request, split), blocks) << split;
  }
  for (const auto& [split, blocks] : Launches{{3, 120}, {4, 128}, {5, 120}, {6, 108}, {7, 126}}) {
    EXPECT_LT(reachable_sms(request, split), blocks) << split;
  }
}

TEST(Planner, HasACalibrationForEveryKernel) {
  for (const Calibration::Kernel& kernel : kH100Calibration.kernels) EXPECT_GT(kernel.stage, 0);
}

TEST(Planner, SaysWhyItTakesTheSlowPath) {
  const auto plan_of = [](const MatmulProblem& problem) {
    return describe(best_plan(problem, kH100));
  };
  using testing::HasSubstr;
  EXPECT_THAT(plan_of(MatmulProblem::of_shape(4, 64, 300)), HasSubstr("rows of a"));
  EXPECT_THAT(plan_of(MatmulProblem::of_shape(4, 64, 256, {8, 8})), HasSubstr("multiple of 32"));
  EXPECT_THAT(plan_of(MatmulProblem::of_shape(kMaxExtent, kMaxExtent, 16)), HasSubstr("too large"));
}

TEST(Planner, HandlesTheLargestExtents) {
  constexpr std::int64_t kHuge = kMaxExtent - 2047;
  for (const auto& problem :
       {MatmulProblem::of_shape(kHuge, 1, 16), MatmulProblem::of_shape(1, kHuge, 16),
        MatmulProblem::of_shape(1, 1, kHuge)}) {
    for (const Backend backend : {Backend::sm80, Backend::sm90}) {
      const MatmulPlan plan = best_plan(problem, {backend, kH100.sm_count, kH100.shared_bytes});
      EXPECT_TRUE(plan.is_tuned());
      EXPECT_GT(plan.blocks, 0);
    }
  }
}

}  // namespace
}  // namespace octavo::plan

// Walks the grouped schedule as the GPU would, with the clusters drawing work indices in a random
// order.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <random>
#include <set>
#include <variant>
#include <vector>

#include "plan/plan.hpp"
#include "plan/work_index.hpp"

namespace octavo::plan {
namespace {

using Layout = Groups::Layout;
constexpr std::array kLayouts = {Layout::ragged, Layout::offsets, Layout::masked, Layout::row_ids};
constexpr std::array<Block, 5> kBlocks = {{{128, 128}, {128, 128}, {1, 128}, {64, 64}, {32, 32}}};

/// Random counts in one of the layouts, with each row's expert written out.
class Sample {
 public:
  explicit Sample(int trial) : random_(trial) {
    const int experts = up_to(8);
    const Layout layout = kLayouts.at(trial % kLayouts.size());
    std::vector<int> counts(experts);
    const int bits = up_to(4) % 12 + 1;
    for (int& count : counts) count = random_() % 3 == 0 ? 0 : up_to(bits);
    const int capacity = std::ranges::max(counts) + 1;
    for (int expert = 0; expert < experts; ++expert) {
      starts.push_back(std::ssize(owners));
      owners.insert(owners.end(), counts[expert], expert);
      values.push_back(layout == Layout::offsets ? std::ssize(owners) : counts[expert]);
      if (layout == Layout::ragged) owners.resize(owners.size() + random_() % 3, -1);
      if (layout == Layout::masked) owners.resize(starts.back() + capacity, -1);
      if (layout == Layout::row_ids) owners.resize(round_up(owners.size(), kRunAlignment), -1);
    }
    if (layout != Layout::masked) owners.push_back(-1);
    if (layout == Layout::row_ids) values = owners;

    problem = Problem::of_shape(std::ssize(owners), up_to(11), 16LL * up_to(10),
                                kBlocks.at(trial % kBlocks.size()));
    problem.batch_invariant = random_() % 4 == 0;
    problem.max_sms = random_() % 3 == 0 ? up_to(7) : 0;
    problem.b.is_stack = true;
    problem.b.experts = experts;
    problem.groups = {layout,
                      {values.data(), DType::int64, 1, std::ssize(values)},
                      {starts.data(), DType::int64, 1, experts}};
    Target target = kH100;
    if (random_() % 2 == 0) target.sm_count = up_to(7);
    plan = std::get<sm90::Launch>(best_plan(problem, target).launch);
  }

  /// Calls `visit` on every block's every tile.
  template <class Visit>
  void walk(Visit visit) {
    const GroupedSchedule schedule = plan.schedule(problem.table());
    const Mix mix(units(schedule, List::light), units(schedule, List::heavy));
    const int clusters = plan.blocks / plan.sharers();
    split = schedule.split_for(mix.size(), clusters);
    std::vector readers(clusters, WorkReader<OneLane>(schedule, mix));
    for (int job = 0; job < mix.size() * split; ++job) {
      const std::size_t cluster = job < clusters ? job : random_() % clusters;
      ASSERT_TRUE(split == 1 || job < clusters) << "a block has room for one part's sums";
      const Place place = readers[cluster].place_of(job / split);
      const Tile leader = schedule.tile<OneLane>(place, 0);
      for (int rank = 0; rank < plan.sharers(); ++rank) {
        const Tile tile = schedule.tile<OneLane>(place, rank);
        // Peers that disagreed about the tokens they share would hang.
        ASSERT_EQ(tile.first_token, leader.first_token);
        ASSERT_EQ(tile.tokens, leader.tokens);
        if (tile.tokens > 0) visit(schedule.part(tile, job % split, split));
      }
    }
  }

  std::vector<std::int64_t> values;
  std::vector<std::int64_t> starts;
  std::vector<std::int64_t> owners;
  Problem problem;
  sm90::Launch plan;
  int split = 1;

 private:
  int up_to(int bits) { return 1 + static_cast<int>(random_() % (2U << random_() % bits)); }

  static int units(const GroupedSchedule& schedule, List list) {
    std::uint32_t total = 0;
    for (int slot = 0; slot < schedule.groups().slots(); ++slot) {
      total += schedule.units_of(schedule.groups().at(slot), list);
    }
    return static_cast<int>(total);
  }

  std::mt19937 random_;
};

constexpr int kTrials = 400;

void check_coverage(Sample& sample) {
  const Problem& all = sample.problem;
  const TileGrid& grid = sample.plan.grid;
  // How far along K each row has got in each tile of channels.
  std::vector reached(all.m(), std::vector<int>(grid.channel_tiles));
  sample.walk([&](const Tile& tile) {
    ASSERT_LT(tile.first_block, tile.end_block);
    ASSERT_LE(tile.tokens, grid.tile_tokens);
    if (tile.first_channel >= all.n()) return;
    for (int row = tile.first_token; row < tile.first_token + tile.tokens; ++row) {
      ASSERT_EQ(sample.owners.at(row), tile.expert);
      int& k = reached[row][tile.first_channel / grid.tile_channels];
      ASSERT_EQ(tile.first_block, k);
      k = tile.end_block;
    }
  });
  for (int row = 0; row < all.m(); ++row) {
    const int want = sample.owners[row] < 0 ? 0 : grid.k_blocks;
    ASSERT_EQ(std::ranges::count(reached[row], want), grid.channel_tiles) << "in row " << row;
  }
}

TEST(GroupedSchedule, VisitsEachExpertsRowsOnceAndNoOthers) {
  std::set<int> splits;
  for (int trial = 0; trial < kTrials && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    Sample sample(trial);
    check_coverage(sample);
    splits.insert(sample.split);
    EXPECT_TRUE(sample.split == 1 || !sample.problem.batch_invariant);
  }
  EXPECT_THAT(splits, testing::IsSupersetOf({1, 3, 8}));
}

TEST(GroupedSchedule, KeepsWildValuesInsideTheBuffers) {
  using Limits = std::numeric_limits<std::int64_t>;
  constexpr std::array<std::int64_t, 8> kWild = {
      -1, -300, 129, 5000, kMaxExtent, (1LL << 32) + 1, Limits::min(), Limits::max()};
  std::mt19937 random(1);
  for (int trial = 0; trial < kTrials && !HasFailure(); ++trial) {
    SCOPED_TRACE(trial);
    Sample sample(trial);
    for (int i = 0; i < 4; ++i) {
      sample.values[random() % sample.values.size()] = kWild.at(random() % kWild.size());
      sample.starts[random() % sample.starts.size()] = kWild.at(random() % kWild.size());
    }
    sample.walk([&](const Tile& tile) {
      ASSERT_TRUE(tile.expert >= 0 && tile.expert < sample.problem.experts());
      ASSERT_TRUE(tile.first_token >= 0 && tile.first_token + tile.tokens <= sample.problem.m());
    });
  }
}

TEST(GroupedPlanner, FitsTheDeviceAndObeysTheOptions) {
  std::set<int> kernels;
  for (int trial = 0; trial < kTrials; ++trial) {
    const Sample sample(trial);
    const sm90::Launch& plan = sample.plan;
    SCOPED_TRACE(describe(plan));
    kernels.insert(plan.kernel);
    EXPECT_TRUE(plan.blocks > 0 && plan.blocks % plan.sharers() == 0);
    EXPECT_TRUE(sample.problem.max_sms == 0 || plan.blocks <= sample.problem.max_sms);
    EXPECT_LE(plan.layout().bytes, sm90::kMaxSharedBytes);
    EXPECT_GE(plan.stages, 2);
    EXPECT_EQ(plan.layout().queue_offset % 16, 0);
    EXPECT_LE(plan.workspace_bytes(), 32'000'000U);
  }
  EXPECT_EQ(std::ssize(kernels),
            std::ranges::count(sm90::kKernels, sm90::Family::grouped, &sm90::KernelShape::family));
}

TEST(Mix, SpreadsEachListEvenlyUpToTheLargestCounts) {
  for (const auto& [light, heavy] :
       {std::pair{0, 7}, {7, 0}, {100, 33}, {1, 1 << 29}, {1 << 29, 1 << 29}}) {
    const Mix mix(light, heavy);
    EXPECT_EQ(mix.before(0, List::heavy), 0);
    EXPECT_EQ(mix.before(mix.size(), List::heavy), heavy);
    EXPECT_NEAR(mix.before(mix.size() / 2, List::heavy), heavy / 2.0, 1 + heavy * 1e-6);
  }
}

}  // namespace
}  // namespace octavo::plan

// The fused MoE layer's schedules, walked on the host.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <set>
#include <tuple>
#include <variant>
#include <vector>

#include "plan/moe/fused.hpp"
#include "plan/problem.hpp"
#include "plan/sm90/shared_layout.hpp"

namespace octavo::plan {
namespace {

using tiled::Job;
using tiled::JobCounts;
using tiled::JobList;

class Draws {
 public:
  int operator()(int least, int most) {
    return std::uniform_int_distribution(least, most)(source_);
  }

 private:
  std::mt19937 source_{5};  // NOLINT(*-random-generator-seed): a failure must repeat.
};

/// One block that takes every job in turn must never have to wait, or the kernel could hang.
TEST(MoeJobs, EachComesOnceAndAfterAllThatItNeeds) {
  Draws draw;
  for (int trial = 0; trial < 2000; ++trial) {
    const int groups = draw(0, 9);
    const int down_tiles = draw(1, 12);
    const JobCounts counts{draw(1, 4), down_tiles, draw(1, down_tiles),
                           draw(1, 4), draw(1, 5), draw(0, 40)};
    const JobList list(counts, groups);
    std::vector<int> counters(counts.counters(groups));
    std::set<std::tuple<Job::Kind, int, int, int>> seen;
    int index = 0;
    for (Job job = list.at(0); job.kind != Job::Kind::end; job = list.at(++index)) {
      for (const auto [counter, count] : {list.inputs_of(job), list.room_for(job)}) {
        ASSERT_EQ(counters.at(counter), count) << "job " << index << " of trial " << trial;
      }
      ASSERT_NE(list.counter_of(job), JobList::kDealer);
      ++counters.at(list.counter_of(job));
      ASSERT_GT(job.tiles, 0);
      for (int part = job.part; part < job.part + job.tiles; ++part) {
        ASSERT_TRUE(seen.emplace(job.kind, job.group, job.slab, part).second);
        if (job.kind != Job::Kind::down) continue;
        ASSERT_LT(part, down_tiles);
        ASSERT_EQ(part / counts.slab_tiles, job.slab);
      }
    }
    ASSERT_EQ(seen.size(),
              groups * (counts.gate_up_tiles + down_tiles) + counts.slabs() * counts.combines);
    // Every block draws once past the end.
    for (int later = 1; later < 200; ++later)
      ASSERT_EQ(list.at(index + later).kind, Job::Kind::end);
  }
}

TEST(MoeDeal, AnItemsWarpsAreThoseThatHaveItsSteps) {
  Draws draw;
  for (int trial = 0; trial < 2000; ++trial) {
    const int items = draw(0, 70);
    const int steps = draw(1, 30);
    const int warps = draw(1, 32);
    const streamed::Deal deal(items, steps, Divisor(warps));
    ASSERT_EQ(deal.first_step(0), 0);
    ASSERT_EQ(deal.first_step(warps), items * steps);
    for (int item = 0; item < items; ++item) {
      for (int warp = 0; warp < warps; ++warp) {
        const bool has_steps = std::max(deal.first_step(warp), item * steps) <
                               std::min(deal.first_step(warp + 1), (item + 1) * steps);
        ASSERT_EQ(has_steps, warp >= deal.first_warp(item) && warp <= deal.last_warp(item));
      }
    }
  }
}

/// Block FP8 experts with no data, of which each token chooses eight.
MoeProblem layer(int tokens, int hidden, int width, int experts) {
  const auto stack = [&](std::int64_t n, std::int64_t k) {
    Weights weights = Problem::of_shape(1, n, k).b;
    weights.experts = experts;
    weights.code_stride = n * k;
    return Projection{.weights = weights, .inputs = DType::fp8};
  };
  return {.x = {{nullptr, DType::bf16, tokens, hidden}, {}, {}},
          .choices = {.ids = {nullptr, DType::int32, tokens, 8}, .weights = {}, .experts = experts},
          .gate_up = stack(std::int64_t{2} * width, hidden),
          .down = stack(hidden, width),
          .gate = {},
          .out = {}};
}

TEST(MoePlan, FitsTheSharedMemoryOfAnySmallerGpu) {
  Draws draw;
  Target ada = kH100;
  ada.shared_bytes = 100 * 1024;
  for (int trial = 0; trial < 2000; ++trial) {
    const MoeProblem problem = layer(draw(1, 64), 16 * draw(1, 600), 16 * draw(1, 900), 512);
    for (const Target& target : {kH100, ada}) {
      const auto launch = streamed::launch_for(problem, target);
      if (!launch) continue;
      for (const streamed::Pass& pass : {launch->gate_up, launch->down}) {
        ASSERT_GT(pass.round_units, 0);
        ASSERT_LE(pass.shared_bytes, target.shared_bytes - kReservedBytesPerBlock);
      }
    }
    const auto launch = tiled::launch_for(problem, kH100);
    ASSERT_TRUE(launch && launch->stages >= 3 && launch->shared_bytes() <= sm90::kMaxSharedBytes);
  }
}

TEST(MoePlan, FewTokensAreStreamedUnlessTheirBitsMustNotDependOnTheBatch) {
  const auto is_streamed = [](const MoeProblem& problem) {
    const auto fused = fused_moe_for(problem, kH100);
    return fused && std::holds_alternative<streamed::Launch>(*fused);
  };
  MoeProblem problem = layer(16, 2048, 768, 128);
  EXPECT_TRUE(is_streamed(problem));
  problem.batch_invariant = true;
  EXPECT_FALSE(is_streamed(problem));
  EXPECT_FALSE(is_streamed(layer(128, 2048, 768, 128)));
  // These have 180 strips for 132 blocks.
  EXPECT_FALSE(is_streamed(layer(16, 2880, 2880, 128)));
  EXPECT_TRUE(is_streamed(layer(16, 2880, 128, 128)));
  EXPECT_TRUE(is_streamed(layer(2, 2880, 2880, 128)));
}

TEST(MoePlan, TheStreamedKernelKeepsMoreTokensWhereTheTiledOneCannotRun) {
  const auto way = [](const MoeProblem& problem) {
    const auto fused = fused_moe_for(problem, kH100);
    return fused ? describe(*fused) : "steps";
  };
  MoeProblem problem = layer(12, 2048, 768, 128);
  problem.must_quantize = true;
  EXPECT_THAT(way(problem), testing::StartsWith("tiled"));
  problem = layer(32, 2048, 768, 128);
  EXPECT_THAT(way(problem), testing::StartsWith("tiled"));
  problem.down.weights.block = {64, 64};
  EXPECT_THAT(way(problem), testing::StartsWith("streamed"));
}

/// All of its products would take 470 MB.
TEST(MoePlan, HoldsOnlyAFewSlabsOfALargeLayer) {
  const MoeProblem problem = layer(4096, 7168, 256, 256);
  const auto fused = fused_moe_for(problem, kH100);
  EXPECT_THAT(fused ? workspace_bytes(*fused, problem) : 0,
              testing::AllOf(testing::Gt(0), testing::Lt(240'000'000)));
}

}  // namespace
}  // namespace octavo::plan

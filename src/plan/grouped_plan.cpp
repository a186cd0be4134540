#include "plan/grouped_plan.hpp"

#include <algorithm>
#include <cstdint>
#include <sstream>

#include "plan/matmul_plan.hpp"
#include "plan/remembered.hpp"
#include "plan/sm80/choices.hpp"

namespace octavo::plan {
namespace {

Request request_of(const GroupedProblem& problem, const Target& target) {
  Request request = Request::of(problem.all, target);
  const bool aligned = problem.code_stride % 16 == 0 && problem.code_stride >= 0 &&
                       problem.code_stride < kTmaPitchLimit;
  if (problem.experts > 1 && !aligned)
    request.obstacle = "the experts of b are not 16-byte aligned";
  return request;
}

/// Plans as if the rows were spread evenly. The blocks take turns at whatever tiles there are.
GroupedPlan sm80_plan(Request request, int experts) {
  request.experts = std::clamp(experts, 1, request.m);
  request.m = ceil_div(request.m, request.experts);
  const sm80::Choice choice = remembered<sm80::best_choice>(request);
  return {Route::of(request, std::int64_t{request.sms} * resident_blocks(request, choice)), choice};
}

int deepest_ring(GroupedPlan plan) {
  plan.stages = kMaxSharedBytes / stage_bytes(plan.shape());
  while (plan.layout().bytes > kMaxSharedBytes) --plan.stages;
  return plan.stages;
}

/// An odd tile is paired with one beyond the edge, which is waste unless there are many.
bool pairs_pay(const Request& request, const KernelShape& shape) {
  constexpr int kManyTiles = 16;
  const int channel_tiles = ceil_div(request.n, shape.channels);
  return request.sms > 1 && (channel_tiles % 2 == 0 || channel_tiles > kManyTiles);
}

/// A part of K must be long enough to repay the trip through memory that sums the parts.
int max_split(const Request& request) {
  constexpr int kShortestPart = 8;
  const int parts = std::min(ceil_div(request.k, kBlockK) / kShortestPart, kMaxSplit);
  return request.batch_invariant || parts < kLeastSplit ? 1 : parts;
}

}  // namespace

std::size_t GroupedPlan::counter_bytes() const {
  return std::size_t{kCounterBytes} * (1 + (max_split > 1 ? blocks * shape().consumer_warps() : 0));
}

std::size_t GroupedPlan::workspace_bytes() const {
  if (backend != Backend::sm90 || !is_tuned()) return 0;
  const std::size_t tile_bytes = sizeof(float) * shape().tokens * shape().channels;
  return counter_bytes() + (max_split > 1 ? blocks * tile_bytes : 0);
}

GroupedPlan plan_grouped(const GroupedProblem& problem, const Target& target) {
  constexpr std::int64_t kAnyLayoutBlocksPerSm = 4;
  const Request request = request_of(problem, target);
  GroupedPlan plan{Route::of(request, request.sms * kAnyLayoutBlocksPerSm)};
  if (!plan.is_tuned()) return plan;
  if (plan.backend == Backend::sm80) return sm80_plan(request, problem.experts);
  while (!reads_scales(plan.shape(), request)) ++plan.kernel;
  plan.sharers = pairs_pay(request, plan.shape()) ? 2 : 1;
  plan.blocks = request.sms - request.sms % plan.sharers;
  plan.k_blocks = ceil_div(request.k, kBlockK);
  plan.stages = deepest_ring(plan);
  plan.max_split = max_split(request);
  return plan;
}

GroupedSchedule schedule_of(const GroupedProblem& problem, const GroupedPlan& plan) {
  int channels = kAnyLayoutTile;
  if (plan.is_tuned()) {
    channels = plan.backend == Backend::sm90 ? plan.shape().channels : plan.sm80.shape().channels;
  }
  const MatmulProblem& all = problem.all;
  return {problem.table(), TileGrid::of(kGroupedTokens, channels, all.m(), all.n(), all.k()),
          plan.sharers, plan.max_split};
}

std::string describe(const GroupedPlan& plan) {
  if (!plan.is_tuned()) return describe_untuned(plan);
  if (plan.backend == Backend::sm80) return describe(plan.sm80, plan.blocks);
  std::ostringstream text;
  text << "sm90 grouped " << describe(plan.shape()) << " max_split=" << plan.max_split
       << " multicast=" << (plan.sharers > 1 ? "tokens" : "none") << " stages=" << plan.stages
       << " blocks=" << plan.blocks << " shared=" << plan.layout().bytes
       << " workspace=" << plan.workspace_bytes();
  return text.str();
}

}  // namespace octavo::plan

#include "plan/grouped_plan.hpp"

#include <algorithm>
#include <cstdint>
#include <sstream>

#include "plan/matmul_plan.hpp"
#include "plan/request.hpp"

namespace octavo::plan {
namespace {

const char* sm90_obstacle(const GroupedProblem& problem, const Request& request) {
  const bool aligned = problem.code_stride % 16 == 0 && problem.code_stride >= 0 &&
                       problem.code_stride < kTmaPitchLimit;
  if (problem.experts > 1 && !aligned) return "the experts of b are not 16-byte aligned";
  return request.obstacle;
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
  if (backend != Backend::sm90) return 0;
  const std::size_t tile_bytes = sizeof(float) * shape().tokens * shape().channels;
  return counter_bytes() + (max_split > 1 ? blocks * tile_bytes : 0);
}

GroupedPlan plan_grouped(const GroupedProblem& problem, const Target& target) {
  if (target.backend == Backend::reference) return {};
  const Request request = Request::of(problem.all, target);
  GroupedPlan plan{.backend = target.backend, .blocks = request.sms, .overlaps = !request.capped};
  if (plan.backend == Backend::sm90) plan.detour = sm90_obstacle(problem, request);
  if (plan.backend == Backend::sm80 || plan.detour != nullptr) {
    constexpr int kAnyLayoutBlocksPerSm = 4;
    plan.backend = Backend::sm80;
    plan.blocks *= request.capped ? 1 : kAnyLayoutBlocksPerSm;
    return plan;
  }
  while (!reads_scales(plan.shape(), request)) ++plan.kernel;
  plan.sharers = pairs_pay(request, plan.shape()) ? 2 : 1;
  plan.blocks -= plan.blocks % plan.sharers;
  plan.stages = deepest_ring(plan);
  plan.max_split = max_split(request);
  return plan;
}

GroupedSchedule schedule_of(const GroupedProblem& problem, const GroupedPlan& plan) {
  // The sm80 kernel takes each tile in two halves.
  const KernelShape shape = plan.backend == Backend::sm90
                                ? plan.shape()
                                : coarse(Family::persistent, kGroupedTokens, kAnyLayoutTile);
  const MatmulProblem& all = problem.all;
  return {problem.table(), TileGrid::of(shape, all.m(), all.n(), all.k()), plan.sharers,
          plan.max_split};
}

std::string describe(const GroupedPlan& plan) {
  if (plan.backend == Backend::reference) return "reference";
  if (plan.backend == Backend::sm80) return describe_any_layout(plan.blocks, plan.detour);
  std::ostringstream text;
  text << "sm90 grouped " << describe(plan.shape()) << " max_split=" << plan.max_split
       << " multicast=" << (plan.sharers > 1 ? "tokens" : "none") << " stages=" << plan.stages
       << " blocks=" << plan.blocks << " shared=" << plan.layout().bytes
       << " workspace=" << plan.workspace_bytes();
  return text.str();
}

}  // namespace octavo::plan

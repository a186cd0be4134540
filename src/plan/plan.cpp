#include "plan/plan.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <sstream>
#include <utility>

#include "numeric/integer.hpp"

namespace octavo::plan {
namespace {

std::string describe(const HostLaunch& launch) {
  const Target& target = launch.target;
  const std::string isa =
      target.backend == Backend::cpu ? std::string(" ") + name_of(target.isa) : "";
  return name_of(target.backend) + isa + ' ' + describe(launch.operands);
}

std::string describe(const SlowLaunch& launch) {
  std::ostringstream text;
  text << "any_layout " << describe(launch.operands) << " tile=" << SlowLaunch::kTileSide << 'x'
       << SlowLaunch::kTileSide << " blocks=" << launch.blocks
       << " workspace=0 (slow path: " << launch.reason << ')';
  return text.str();
}

SlowLaunch slow_launch(const Request& request) {
  constexpr std::int64_t kGroupedBlocksPerSm = 4;  // The host cannot count their tiles.
  const std::int64_t tiles = std::int64_t{ceil_div(request.m, SlowLaunch::kTileSide)} *
                             ceil_div(request.n, SlowLaunch::kTileSide);
  return {.reason = request.obstacle != nullptr ? request.obstacle
                                                : "no tuned kernel multiplies these types",
          .operands = request.operands,
          .blocks =
              request.blocks_for(request.is_grouped() ? request.sms * kGroupedBlocksPerSm : tiles)};
}

}  // namespace

float Plan::microseconds() const {
  return std::visit([](const auto& each) { return each.microseconds; }, launch);
}

bool Plan::quantizes() const {
  return std::visit(
      [](const auto& each) {
        if constexpr (requires { each.quantizes(); }) return each.quantizes();
        return false;
      },
      launch);
}

std::size_t Plan::workspace_bytes() const {
  return std::visit(
      [](const auto& each) {
        if constexpr (requires { each.workspace_bytes(); }) return each.workspace_bytes();
        return std::size_t{0};
      },
      launch);
}

std::vector<Plan> all_plans(const Request& request) {
  const Backend backend = request.target.backend;
  if (!is_gpu(backend)) return {{HostLaunch{request.target, request.operands}}};
  std::vector<Plan> plans;
  const auto offer = [&](const auto& launches) {
    for (const auto& launch : launches) plans.push_back({launch, !request.capped});
  };
  // Every GPU runs the sm80 kernels, so a rare pair of types needs no kernel for a later one.
  if (request.obstacle == nullptr && backend == Backend::sm90) offer(sm90::launches_for(request));
  if (request.obstacle == nullptr && plans.empty()) offer(sm80::launches_for(request));
  if (plans.empty()) offer(std::array{slow_launch(request)});
  return plans;
}

/// A search costs microseconds, and a model repeats a few shapes. So each thread remembers some.
Plan best_plan(const Request& request) {
  constexpr std::size_t kRemembered = 32;
  thread_local std::vector<std::pair<Request, Plan>> memory;
  const auto known = std::ranges::find(memory, request, &std::pair<Request, Plan>::first);
  if (known != memory.end()) return known->second;
  if (memory.size() == kRemembered) memory.erase(memory.begin());
  const Plan best = std::ranges::min(all_plans(request), {}, &Plan::microseconds);
  return memory.emplace_back(request, best).second;
}

std::string describe(const Plan& plan) {
  return std::visit([](const auto& launch) { return describe(launch); }, plan.launch);
}

}  // namespace octavo::plan

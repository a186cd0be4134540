#include "plan/moe/streamed.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <sstream>

#include "plan/carver.hpp"
#include "plan/gpu.hpp"
#include "plan/moe/fusable.hpp"

namespace octavo::plan::streamed {
namespace {

constexpr int kSumRowBytes = kStripRows * sizeof(float);
/// Loads land in L1, which has what shared memory leaves.
constexpr int kMostSharedBytes = 164 << 10;

/// Each step finds the scales of its own tokens, so a block must lie within one.
bool can_quantize_for(const Weights& weights) {
  const std::int64_t cols = weights.block.cols;
  return cols <= kDepth &&
         (cols >= weights.cols || std::has_single_bit(static_cast<unsigned>(cols)));
}

bool can_multiply(const Weights& weights, const Target& target) {
  if (!has_narrow_strides(weights.codes) || !has_narrow_strides(weights.scales)) return false;
  const format::Description& description = format::description_of(weights.format);
  if (!has_kernel(description)) return false;
  if (description.has_records) return true;
  // Most older GPUs have no instruction that widens FP8.
  if (description.stored == DType::fp8 && target.backend != Backend::sm90) return false;
  return weights.block.cols >= weights.cols || weights.block.cols % kPartCols == 0;
}

/// A group with more rows than an MMA has columns is decoded again, and every block reads all the
/// hidden values. Both cost more as the experts' rows grow.
bool has_few_rows(const MoeProblem& problem) {
  return problem.rows() <= kMostRows &&
         (problem.tokens() <= 2 * kMostGroupRows || problem.rows() <= 2 * problem.choices.experts);
}

int stage_bytes(const Weights& weights, int group_rows) {
  const int scale_bytes = format::has_records(weights)
                              ? kDepth / records::kCols * records::layout_of(weights).group_bytes
                              : kParts * kMostGroupRows * 4;
  return group_rows * kTokenBytes + round_up(scale_bytes, kBankBytes);
}

/// Each unit takes `unit_rows` of sums, and each warp a group's rows more for an item it shares.
Pass pass_for(const Launch& launch, const Weights& weights, int units, int unit_rows, int budget) {
  const int stage = stage_bytes(weights, launch.group_rows);
  const int fixed = kGroupsBytes + launch.warps * (stage + launch.group_rows * kSumRowBytes);
  const int room = std::max(budget - fixed, 0) / (unit_rows * kSumRowBytes);
  const int own = ceil_div(units, launch.blocks);
  const int round = room == 0 ? 0 : ceil_div(own, ceil_div(own, room));
  return {round, stage, fixed + round * unit_rows * kSumRowBytes};
}

}  // namespace

Workspace Launch::place(const MoeProblem& problem, std::byte* memory) const {
  // Values that are to be quantised may lie outside fp16's range.
  const DType type = quantizes ? DType::bf16 : problem.x.codes.dtype;
  Carver carver(memory);
  return {carver.matrix(type, problem.rows(), problem.width()),
          static_cast<std::size_t>(carver.used())};
}

std::optional<Launch> launch_for(const MoeProblem& problem, const Target& target) {
  const Weights& first = problem.gate_up.weights;
  const Weights& second = problem.down.weights;
  // How K is dealt to warps depends on the batch.
  if (!is_gpu(target.backend) || problem.batch_invariant || !is_fusable(problem) ||
      size_of(problem.x.codes.dtype) != 2 || !has_few_rows(problem) ||
      !can_multiply(first, target) || !can_multiply(second, target)) {
    return std::nullopt;
  }
  const bool quantizes = problem.must_quantize;
  if (quantizes && !(can_quantize_for(first) && can_quantize_for(second))) return std::nullopt;

  const int budget = std::min(target.shared_bytes, kMostSharedBytes) - kReservedBytesPerBlock;
  Launch launch{.blocks = target.usable_sms(problem.max_sms),
                .warps = most_warps(format::description_of(first.format)),
                .group_rows = std::min(problem.tokens(), kMostGroupRows),
                .quantizes = quantizes,
                .gate_up = {},
                .down = {}};
  for (; launch.warps > 0; launch.warps -= kSchedulers) {
    launch.gate_up = pass_for(launch, first, problem.rows() * (problem.width() / kStripRows),
                              2 * launch.group_rows, budget);
    launch.down = pass_for(launch, second, problem.hidden() / kStripRows, problem.rows(), budget);
    if (launch.gate_up.round_units > 0 && launch.down.round_units > 0) return launch;
  }
  return std::nullopt;
}

std::string describe(const Launch& launch) {
  std::ostringstream text;
  text << "streamed" << (launch.quantizes ? " quantizing" : "") << " blocks=" << launch.blocks
       << " warps=" << launch.warps;
  return text.str();
}

}  // namespace octavo::plan::streamed

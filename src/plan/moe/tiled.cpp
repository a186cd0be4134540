#include "plan/moe/tiled.hpp"

#include <algorithm>
#include <sstream>

#include "plan/carver.hpp"
#include "plan/moe/fusable.hpp"
#include "plan/sm90/shared_layout.hpp"

namespace octavo::plan::tiled {
namespace {

constexpr int kSwizzleBytes = 1024;
/// Slabs of the first size stay in L2. Blocks would wait for each other if they had but one tile,
/// so they may grow to the second.
constexpr int kCachedSlabBytes = 18 << 20;
constexpr int kMostSlabBytes = 48 << 20;
/// By then a slab's last products are stored, so none waits for them.
constexpr int kLagWaves = 2;
/// To draw a job and to report it each take a trip to L2, which a shorter one would not hide.
constexpr int kLeastJobStages = 4;
constexpr int kMostCombineStages = 8;  ///< In one job. Longer ones would end unevenly.

/// FP8 sums are promoted once a stage, with one scale for each of a warp's strips of FP8 weights.
bool can_promote(const Weights& weights) {
  const Block& block = weights.block;
  return block.cols >= weights.cols ||
         (block.cols % kDepth == 0 &&
          (block.rows >= weights.rows || block.rows % sm90::kWarpRows == 0));
}

bool suits(const KernelShape& shape, const MoeProblem& problem) {
  if (shape.operands != problem.gate_up.operands() || shape.operands != problem.down.operands()) {
    return false;
  }
  if (shape.operands.tokens != DType::fp8) return true;
  // The hidden values are quantised by the tile that makes them, so their blocks are that wide.
  const bool keeps_blocks = problem.down.weights.block.cols == std::min(kDepth, problem.width());
  return can_promote(problem.gate_up.weights) && can_promote(problem.down.weights) &&
         (keeps_blocks || !problem.must_quantize);
}

/// Room for more tokens than most experts have would only leave less for weights.
int tile_tokens(const KernelShape& shape, const MoeProblem& problem) {
  const int mean = problem.rows() / problem.choices.experts;
  if (mean > 100) return shape.most_tokens;
  return std::min(mean <= 24 ? 64 : 128, shape.most_tokens);
}

StageLayout stage_layout(const KernelShape& shape, const MoeProblem& problem) {
  const auto weight_bytes = [](const Weights& weights) {
    return format::has_records(weights) ? kStrips * records::layout_of(weights).bytes()
                                        : kChannels * kDepth;
  };
  StageLayout stage{.tokens = tile_tokens(shape, problem)};
  stage.weights_offset = stage.tokens * kDepth * shape.operands.token_bytes();
  stage.scales_offset = stage.weights_offset + std::max(weight_bytes(problem.gate_up.weights),
                                                        weight_bytes(problem.down.weights));
  const int scales = shape.operands.has_quantized_tokens() ? stage.tokens + kStrips : 0;
  stage.bytes =
      std::max(round_up(stage.scales_offset + scales * 4, kSwizzleBytes), Combining::kStageBytes);
  return stage;
}

/// A stage's scales then lie together.
Quantized with_scales_by_column(Quantized rows) {
  rows.scales.row_stride = 1;
  rows.scales.col_stride = rows.scales.rows;
  return rows;
}

int slab_tiles(const MoeProblem& problem, int down_tiles) {
  const int tile_bytes = problem.rows() * kChannels * size_of(problem.product_type());
  const int most =
      std::max(kCachedSlabBytes / tile_bytes, std::clamp(kMostSlabBytes / tile_bytes, 1, 2));
  return ceil_div(down_tiles, ceil_div(down_tiles, most));
}

}  // namespace

Workspace Launch::place(const MoeProblem& problem, std::byte* memory) const {
  const DType type = shape().operands.tokens;
  const int buffered_tiles = std::min(kSlabBuffers * jobs.slab_tiles, jobs.down_tiles);
  Carver carver(memory);
  return {
      .tokens = carver.inputs(type, type == problem.x.codes.dtype ? 0 : problem.tokens(),
                              problem.hidden(), problem.gate_up.weights.block.cols),
      .hidden = with_scales_by_column(carver.inputs(type, problem.rows(), problem.width(), kDepth)),
      .products = carver.matrix(problem.product_type(),
                                std::int64_t{buffered_tiles} * problem.rows(), kChannels),
      .rows = carver.array<Row>(problem.rows()),
      .groups = carver.array<Group>(most_groups),
      .is_local = carver.array<bool>(problem.rows()),
      .totals = carver.array<Counts>(1),
      .counters = carver.array<int>(jobs.counters(most_groups)),
      .bytes = static_cast<std::size_t>(carver.used())};
}

std::optional<Launch> launch_for(const MoeProblem& problem, const Target& target) {
  if (target.backend != Backend::sm90 || !is_fusable(problem) || problem.top_k() > kMostChoices) {
    return std::nullopt;
  }
  const auto* shape =
      std::ranges::find_if(kKernels, [&](const KernelShape& each) { return suits(each, problem); });
  if (shape == kKernels.end()) return std::nullopt;

  const int blocks = target.usable_sms(problem.max_sms);
  const StageLayout stage = stage_layout(*shape, problem);
  const int down_tiles = ceil_div(problem.hidden(), kChannels);
  const int slab = slab_tiles(problem, down_tiles);
  const int stage_pieces =
      Combining::kStageBytes / (problem.top_k() * kChannels * size_of(problem.product_type()));
  const int slab_stages = ceil_div(problem.tokens() * slab, stage_pieces);
  const int job_stages = std::min(ceil_div(slab_stages, blocks), kMostCombineStages);
  return Launch{
      .kernel = static_cast<int>(shape - kKernels.begin()),
      .blocks = blocks,
      .stage = stage,
      .stages = std::min((sm90::kMaxSharedBytes - kFixedBytes) / stage.bytes, kMostStages),
      .most_groups =
          std::min(problem.choices.experts, problem.rows()) + problem.rows() / stage.tokens,
      .jobs = {.gate_up_tiles =
                   ceil_div(problem.width(), problem.gate.has_up() ? kHalfChannels : kChannels),
               .down_tiles = down_tiles,
               .slab_tiles = slab,
               .job_tiles = std::max(kLeastJobStages / ceil_div(problem.width(), kDepth), 1),
               .combines = ceil_div(slab_stages, job_stages),
               .lag = kLagWaves * blocks},
      .combining = {stage_pieces, job_stages}};
}

std::optional<DType> best_input_type(MoeProblem problem, const Target& target) {
  const auto runs_with = [&](DType type) {
    problem.gate_up.inputs = problem.down.inputs = type;
    return launch_for(problem, target).has_value();
  };
  const DType plain = problem.x.codes.dtype;
  for (const DType type : {DType::fp8, plain}) {
    if (runs_with(type)) return type;
  }
  return std::nullopt;
}

std::string describe(const Launch& launch) {
  std::ostringstream text;
  text << "tiled " << describe(launch.shape().operands) << " tile=" << launch.stage.tokens << 'x'
       << kChannels << " stages=" << launch.stages << " slabs=" << launch.jobs.slabs()
       << " blocks=" << launch.blocks;
  return text.str();
}

}  // namespace octavo::plan::tiled

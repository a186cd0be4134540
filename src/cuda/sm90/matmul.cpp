// Turns a problem and its plan into kernel parameters.
#include <algorithm>

#include "cuda/backend.hpp"
#include "cuda/sm90/make_params.hpp"

namespace octavo::gpu {
namespace {

/// About what memory delivers between one kernel's last load and the next one's first.
constexpr int kPrefetchBytes = 4'000'000;

/// Where SMs have several tiles each, the preceding kernel's blocks end over a longer time.
constexpr int kPreloadBytes = 9'000'000;

int blocks_in(int bytes, std::int64_t bytes_per_block) {
  return std::max(1, static_cast<int>(bytes / bytes_per_block));
}

/// What every dense launch needs.
struct Launch {
  Launch(const auto& problem, const ConstMatrix& weights, const sm90::Lines& lines,
         const plan::MatmulPlan& plan, const Context& context)
      : device(context.device_index),
        plan(plan),
        stream(context.stream),
        grid(plan::TileGrid::of(plan.choice.shape(), problem.m(), problem.n(), problem.k())),
        inputs(make_inputs(problem.a.codes, weights, lines, problem.constant_weights)) {}

  sm90::Inputs make_inputs(const ConstMatrix& tokens, const ConstMatrix& weights,
                           const sm90::Lines& lines, bool constant_weights) const {
    const plan::KernelShape& shape = plan.choice.shape();
    const bool shares_tokens = plan.choice.multicast == plan::Multicast::tokens;
    const bool shares_weights = plan.choice.multicast == plan::Multicast::weights;
    const int own_bytes = shape.channels * lines.row_bytes / (shares_weights ? 2 : 1);
    const auto grid_bytes = std::int64_t{own_bytes} * plan.blocks;  // For each block of K.
    return {.tokens = sm90::make_operand(tokens, shape.tokens, shares_tokens),
            .weights = sm90::make_operand(weights, shape.channels, shares_weights, {}, lines),
            .ring = {plan.choice.layout(), shares_tokens || shares_weights ? 2 : 1},
            .preload_blocks = constant_weights ? preload_blocks(grid_bytes) : 0,
            .prefetch_blocks = blocks_in(kPrefetchBytes, grid_bytes),
            .weights_read_once = grid.token_tiles <= (shares_weights ? 2 : 1)};
  }

  /// Any more would hold up the tokens, which are loaded after them.
  int preload_blocks(std::int64_t grid_bytes) const {
    constexpr int kLeast = 2;
    const int jobs = grid.paired_tiles(plan.choice.multicast) * plan.choice.split;
    const bool several_each = jobs > device_info(device.index()).sm_count;
    return std::min(several_each ? blocks_in(kPreloadBytes, grid_bytes) : kLeast,
                    plan.choice.stages);
  }

  /// The courier pauses after a warp's rows, for a quarter of the time that they took to multiply.
  /// A sleep can last twice as long as was asked.
  int pause_ns(const sm90::Output& output) const {
    constexpr std::int64_t kProductsPerNs = 26'000;
    constexpr std::int64_t kLongest = 500;
    const plan::KernelShape& shape = plan.choice.shape();
    if (!output.aligned_octets || inputs.ring.layout.panels < panels_per_tile(shape)) return 0;
    const auto products =
        std::int64_t{grid.k_blocks} * plan::kBlockK * plan::kWarpRows * shape.channels;
    return static_cast<int>(std::min(ceil_div(products, kProductsPerNs), kLongest));
  }

  plan::SplitKSchedule split_k() const { return {grid, plan.choice.split}; }
  plan::PersistentSchedule persistent() const { return {grid, plan.choice.multicast, plan.blocks}; }

  void operator()(const auto& params) const {
    const LaunchShape shape{.blocks = plan.blocks,
                            .threads = plan.choice.shape().threads(),
                            .cluster = plan.choice.cluster(),
                            .shared_bytes = inputs.ring.layout.bytes,
                            .overlaps = plan.overlaps};
    launch_kernel(plan.choice.kernel, params, shape, device, stream);
  }

  DeviceScope device;
  const plan::MatmulPlan& plan;
  void* stream;
  plan::TileGrid grid;
  sm90::Inputs inputs;
};

Launch launch_of(const MatmulProblem& problem, const plan::MatmulPlan& plan,
                 const Context& context) {
  return {problem, problem.b.codes, sm90::kByteLines, plan, context};
}

Launch launch_of(const W4A8Problem& problem, const plan::MatmulPlan& plan, const Context& context) {
  const ConstMatrix& packed = problem.b.packed;
  constexpr int kRows = sm90::kPackedLines.rows;
  const ConstMatrix lines{packed.data, DType::int64, packed.rows / kRows,
                          packed.cols * kRows / size_of(DType::int64)};
  return {problem, lines, sm90::kPackedLines, plan, context};
}

sm90::SplitKParams split_k_params(const MatmulProblem& problem, const Launch& launch) {
  return {launch.inputs, sm90::make_output(problem.out, problem.bias),
          Scales::of(problem, launch.plan.choice.shape().k_per_scale), launch.split_k()};
}

sm90::W4A8SplitKParams split_k_params(const W4A8Problem& problem, const Launch& launch) {
  return {launch.inputs, sm90::make_output(problem.out, {}), problem, launch.split_k()};
}

sm90::PersistentParams persistent_params(const MatmulProblem& problem, const Launch& launch) {
  const plan::KernelShape& shape = launch.plan.choice.shape();
  const sm90::PanelOutput output = sm90::make_panel_output(problem.out, problem.bias, shape);
  return {launch.inputs,
          output,
          sm90::make_token_scale_map(problem, shape),
          Scales::of(problem, shape.k_per_scale),
          launch.persistent(),
          launch.pause_ns(output)};
}

sm90::W4A8PersistentParams persistent_params(const W4A8Problem& problem, const Launch& launch) {
  return {launch.inputs, sm90::make_panel_output(problem.out, {}, launch.plan.choice.shape()),
          problem, launch.persistent()};
}

void split_and_multiply(const MatmulProblem& problem, const Launch& launch) {
  const plan::KernelShape& shape = launch.plan.choice.shape();
  if (shape.swapped()) {
    launch(split_k_params(problem, launch));
  } else {
    launch(sm90::UnswappedSplitParams{launch.inputs,
                                      sm90::make_panel_output(problem.out, problem.bias, shape),
                                      sm90::make_token_scale_map(problem, shape),
                                      Scales::of(problem, shape.k_per_scale), launch.split_k()});
  }
}

void split_and_multiply(const W4A8Problem& problem, const Launch& launch) {
  launch(split_k_params(problem, launch));
}

void multiply(const auto& problem, const plan::MatmulPlan& plan, const Context& context) {
  const Launch launch = launch_of(problem, plan, context);
  if (plan.choice.shape().splits()) {
    split_and_multiply(problem, launch);
  } else {
    launch(persistent_params(problem, launch));
  }
}

void quantize_and_multiply(const ConstMatrix& x, const auto& problem, const plan::MatmulPlan& plan,
                           const Context& context) {
  const Launch launch = launch_of(problem, plan, context);
  auto params = split_k_params(problem, launch);
  // After a kernel that does not overlap, a full prefetch holds up the token, which has yet to be
  // quantised.
  params.inputs.prefetch_blocks = std::max(1, params.inputs.prefetch_blocks / 2);
  launch(sm90::WithLoneToken<decltype(params)>{params, x});
}

}  // namespace

void matmul_sm90(const MatmulProblem& problem, const plan::MatmulPlan& plan,
                 const Context& context) {
  multiply(problem, plan, context);
}

void matmul_sm90(const W4A8Problem& problem, const plan::MatmulPlan& plan, const Context& context) {
  multiply(problem, plan, context);
}

void linear_sm90(const ConstMatrix& x, const MatmulProblem& problem, const plan::MatmulPlan& plan,
                 const Context& context) {
  quantize_and_multiply(x, problem, plan, context);
}

void linear_sm90(const ConstMatrix& x, const W4A8Problem& problem, const plan::MatmulPlan& plan,
                 const Context& context) {
  quantize_and_multiply(x, problem, plan, context);
}

}  // namespace octavo::gpu

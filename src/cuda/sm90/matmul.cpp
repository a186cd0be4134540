// Turns a problem and its plan into kernel parameters.
#include <algorithm>

#include "cuda/backend.hpp"
#include "cuda/sm90/make_params.hpp"

namespace octavo::gpu {
namespace {

/// About what memory delivers between one kernel's last load and the next one's first.
constexpr int kPrefetchBytes = 4'000'000;

sm90::Inputs make_inputs(const MatmulProblem& problem, const plan::Choice& choice,
                         const plan::TileGrid& grid, int blocks) {
  const plan::KernelShape& shape = choice.shape();
  const bool pair_shares_tokens = choice.multicast == plan::Multicast::tokens;
  const bool pair_shares_weights = choice.multicast == plan::Multicast::weights;
  const int rows_per_block = shape.channels / (pair_shares_weights ? 2 : 1);
  return {.tokens = sm90::make_operand(problem.a.codes, shape.tokens, pair_shares_tokens),
          .weights = sm90::make_operand(problem.b.codes, shape.channels, pair_shares_weights),
          .scales = sm90::make_scales(problem, shape),
          .ring = {choice.layout(), pair_shares_tokens || pair_shares_weights ? 2 : 1},
          .prefetch_blocks = std::max(1, kPrefetchBytes / plan::kBlockK / rows_per_block / blocks),
          .weights_read_once = grid.token_tiles <= (pair_shares_weights ? 2 : 1)};
}

}  // namespace

void matmul_sm90(const MatmulProblem& problem, const plan::MatmulPlan& plan,
                 const Context& context) {
  const DeviceScope device(context.device_index);
  const plan::Choice& choice = plan.choice;
  const plan::KernelShape& shape = choice.shape();
  const auto grid = plan::TileGrid::of(shape, problem.m(), problem.n(), problem.k());
  const sm90::Inputs inputs = make_inputs(problem, choice, grid, plan.blocks);
  const LaunchShape launch_shape{.blocks = plan.blocks,
                                 .threads = shape.threads(),
                                 .cluster = choice.cluster(),
                                 .shared_bytes = inputs.ring.layout.bytes,
                                 .overlaps = plan.overlaps};

  if (shape.family == plan::Family::split_k) {
    const sm90::SplitKParams params{inputs, sm90::make_output(problem),
                                    plan::SplitKSchedule(grid, choice.split)};
    launch_kernel(choice.kernel, params, launch_shape, device, context.stream);
    return;
  }
  const sm90::PersistentParams params{inputs, sm90::make_panel_output(problem, shape),
                                      plan::PersistentSchedule(grid, choice.multicast)};
  launch_kernel(choice.kernel, params, launch_shape, device, context.stream);
}

}  // namespace octavo::gpu

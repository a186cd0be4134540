// Turns a layer and its tiled launch into kernel parameters.
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/moe/params.hpp"

namespace octavo::gpu {
namespace tiled {
namespace {

CUtensorMap map_of(const Weights& weights) {
  const Box box = format::has_records(weights)
                      ? Box{kHalfChannels / records::kRows,
                            records::layout_of(weights).bytes() / kPackedElementBytes, false}
                      : Box{kHalfChannels, kDepth};
  return make_tensor_map(in_lines(weights), box, stack_of(weights));
}

Divisor stages_in(std::int64_t cols) { return Divisor(static_cast<int>(ceil_div(cols, kDepth))); }

/// `width` is that of a gate whose up lies apart from it, and otherwise 0.
Product product_of(const Projection& projection, const ConstQuantized& tokens, int width) {
  const Weights& weights = projection.weights;
  return {.weights = map_of(weights),
          .records = format::has_records(weights) ? records::layout_of(weights) : records::Layout{},
          .channels = static_cast<int>(weights.rows),
          .stages = stages_in(weights.cols).value(),
          .tile_step = width > 0 ? kHalfChannels : kChannels,
          .half_step = width > 0 ? width : kHalfChannels,
          .scales = weights.scales,
          .scale_stride = weights.scale_stride,
          .block_rows = Divisor(static_cast<int>(weights.block.rows)),
          .stages_per_scale = stages_in(weights.block.cols),
          .streams_scales = weights.block.cols < weights.cols,
          .bias = projection.bias,
          .tokens = tokens,
          .stages_per_token_scale = stages_in(tokens.block.cols)};
}

template <int kIndex = 0>
void start(int kernel, const Params& params, const LaunchShape& shape, const Queue& queue) {
  if (kernel == kIndex) return launch_kernel<kIndex>(params, shape, queue);
  if constexpr (kIndex + 1 < kKernels.size()) start<kIndex + 1>(kernel, params, shape, queue);
}

void run(const MoeProblem& problem, const Launch& launch, const Queue& queue) {
  const Workspace workspace = launch.place(problem, queue.workspace);
  const bool quantizes = workspace.tokens.codes.rows > 0;
  if (quantizes) {
    gpu::quantize(problem.x.codes, workspace.tokens, {},
                  Context::cuda(queue.device.index(), queue.stream));
  }
  const ConstQuantized tokens = quantizes ? workspace.tokens : problem.x;
  const Matrix& hidden = workspace.hidden.codes;
  const bool has_halves = problem.gate.layout == Gate::Layout::halves;
  route({.choices = problem.choices,
         .top_k = Divisor(problem.top_k()),
         .group_rows = launch.stage.tokens,
         .counters = launch.jobs.counters(launch.most_groups),
         .follows_quantizer = quantizes,
         .workspace = workspace},
        queue);
  start(launch.kernel,
        {.products = {product_of(problem.gate_up, tokens, has_halves ? problem.width() : 0),
                      product_of(problem.down, workspace.hidden, 0)},
         .hidden = make_tensor_map(hidden, {kTokenStep, kBankBytes / size_of(hidden.dtype)}),
         .stage = launch.stage,
         .stages = launch.stages,
         .jobs = launch.jobs,
         .combining = launch.combining,
         .tokens = Divisor(problem.tokens()),
         .rows = Divisor(problem.rows()),
         .workspace = workspace,
         .choices = problem.choices,
         .gate = problem.gate,
         .out = ResultRows::of(problem.out)},
        {.blocks = launch.blocks,
         .threads = kThreads,
         .shared_bytes = launch.shared_bytes(),
         .overlaps = queue.overlaps},
        queue);
}

}  // namespace
}  // namespace tiled

void launch_moe(const MoeProblem& problem, const plan::tiled::Launch& launch, const Queue& queue) {
  tiled::run(problem, launch, queue);
}

}  // namespace octavo::gpu

// Turns a grouped problem and its plan into kernel parameters.
#include "cuda/backend.hpp"
#include "cuda/sm90/make_params.hpp"

namespace octavo::gpu {

void grouped_matmul_sm90(const GroupedProblem& problem, const plan::GroupedPlan& plan,
                         std::byte* workspace, const Context& context) {
  const DeviceScope device(context.device_index);
  const MatmulProblem& all = problem.all;
  const plan::KernelShape& shape = plan.shape();
  const Stack experts{problem.experts, problem.code_stride};
  // Reading ahead helps memory where streaming the weights is all the work, and hurts elsewhere.
  const bool streams = all.m() / problem.experts <= plan::kSlabRows;
  const sm90::Lines& lines = streams ? sm90::kStreamedLines : sm90::kByteLines;
  sm90::GroupedParams params{
      .token_boxes = {},
      .weights = sm90::make_operand(all.b.codes, shape.channels, false, experts, lines),
      .output = sm90::make_panel_output(all.out, all.bias, shape),
      .token_scales = sm90::make_token_scale_map(all, shape),
      .scales = Scales::of(all, shape.k_per_scale, problem.scale_stride),
      .ring = {plan.layout(), plan.sharers},
      .schedule = schedule_of(problem, plan),
      .counters = workspace,
      .split_sums = reinterpret_cast<float*>(workspace + plan.counter_bytes())};
  for (int i = 0; i < sm90::kTokenBoxCount; ++i) {
    params.token_boxes[i] = make_tensor_map(all.a.codes, {sm90::token_box_rows(i), plan::kBlockK});
  }
  const LaunchShape launch_shape{.blocks = plan.blocks,
                                 .threads = shape.threads(),
                                 .cluster = plan.sharers,
                                 .shared_bytes = params.ring.layout.bytes,
                                 .overlaps = plan.overlaps};
  launch_kernel(plan.kernel, params, launch_shape, device, context.stream);
}

}  // namespace octavo::gpu

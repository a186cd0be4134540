// Turns a problem and its plan into kernel parameters.
#include "cuda/backend.hpp"
#include "cuda/sm80/params.hpp"
#include "plan/sm80/choices.hpp"

namespace octavo::gpu {
namespace {

sm80::Fp8Inputs inputs_of(const GroupedProblem& problem, const plan::sm80::Choice& choice) {
  const MatmulProblem& all = problem.all;
  return {all.a.codes, all.b.codes, problem.code_stride,
          Scales::of(all, choice.shape().k_per_scale, problem.scale_stride)};
}

plan::PersistentSchedule schedule_of(const auto& problem, const plan::sm80::Choice& choice) {
  return {grid_of(choice, problem.m(), problem.n(), problem.k()), plan::Multicast::none};
}

template <class Inputs, class Schedule>
void run(const Inputs& inputs, const Destination& output, const Schedule& schedule,
         const auto& plan, const Context& context) {
  const LaunchShape shape{.blocks = plan.blocks,
                          .threads = plan.sm80.warps() * plan::kWarpSize,
                          .shared_bytes = plan.sm80.shared_bytes(),
                          .overlaps = plan.overlaps};
  const sm80::Params<Inputs, Schedule> params{inputs, output, plan.sm80.layout(), schedule};
  launch_kernel(plan.sm80.kernel, params, shape, DeviceScope(context.device_index), context.stream);
}

}  // namespace

void matmul_sm80(const MatmulProblem& problem, const plan::MatmulPlan& plan,
                 const Context& context) {
  run(inputs_of({.all = problem, .groups = {}}, plan.sm80),
      Destination::of(problem.out, problem.bias), schedule_of(problem, plan.sm80), plan, context);
}

void matmul_sm80(const W4A8Problem& problem, const plan::MatmulPlan& plan, const Context& context) {
  run(problem, Destination::of(problem.out, problem.bias), schedule_of(problem, plan.sm80), plan,
      context);
}

void grouped_matmul_sm80(const GroupedProblem& problem, const plan::GroupedPlan& plan,
                         const Context& context) {
  run(inputs_of(problem, plan.sm80), Destination::of(problem.all.out),
      plan::schedule_of(problem, plan), plan, context);
}

}  // namespace octavo::gpu

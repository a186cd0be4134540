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

sm80::Fp8Inputs inputs_of(const MatmulProblem& problem, const plan::sm80::Choice& choice) {
  return inputs_of(GroupedProblem{.all = problem, .groups = {}}, choice);
}

W4A8Problem inputs_of(const W4A8Problem& problem, const plan::sm80::Choice& /*choice*/) {
  return problem;
}

template <class Schedule>
void run(const auto& problem, const Destination& output, const Schedule& schedule,
         const plan::sm80::Choice& choice, int blocks, bool overlaps, const Context& context) {
  const LaunchShape shape{.blocks = blocks,
                          .threads = choice.warps() * plan::kWarpSize,
                          .shared_bytes = choice.shared_bytes(),
                          .overlaps = overlaps};
  using Params = sm80::Params<decltype(inputs_of(problem, choice)), Schedule>;
  launch_kernel(choice.kernel,
                Params{inputs_of(problem, choice), output, choice.layout(), schedule}, shape,
                DeviceScope(context.device_index), context.stream);
}

void multiply(const auto& problem, const plan::MatmulPlan& plan, const Context& context) {
  const auto run_channels = [&](int first, int end, const plan::sm80::Choice& choice, int blocks) {
    const plan::PersistentSchedule schedule(grid_of(choice, problem.m(), end, problem.k(), first),
                                            plan::Multicast::none, blocks);
    run(problem, Destination::of(problem.out, problem.bias), schedule, choice, blocks,
        plan.overlaps, context);
  };
  const plan::sm80::Tail& tail = plan.tail;
  const int tail_start = problem.n() - tail.channels;
  run_channels(0, tail_start, plan.sm80, plan.blocks);
  if (tail.channels > 0) run_channels(tail_start, problem.n(), tail.choice, tail.blocks);
}

}  // namespace

void matmul_sm80(const MatmulProblem& problem, const plan::MatmulPlan& plan,
                 const Context& context) {
  multiply(problem, plan, context);
}

void matmul_sm80(const W4A8Problem& problem, const plan::MatmulPlan& plan, const Context& context) {
  multiply(problem, plan, context);
}

void grouped_matmul_sm80(const GroupedProblem& problem, const plan::GroupedPlan& plan,
                         const Context& context) {
  run(problem, Destination::of(problem.all.out), plan::schedule_of(problem, plan), plan.sm80,
      plan.blocks, plan.overlaps, context);
}

}  // namespace octavo::gpu

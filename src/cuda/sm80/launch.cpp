// Turns a problem and its launch into kernel parameters.
#include "cuda/launchers.hpp"
#include "cuda/sm80/params.hpp"

namespace octavo::gpu {
namespace {

template <class Inputs, class Schedule>
void run(const Inputs& inputs, const Problem& problem, const Schedule& schedule,
         const plan::sm80::Choice& choice, int blocks, const Queue& queue) {
  const LaunchShape shape{.blocks = blocks,
                          .threads = choice.warps() * plan::kWarpSize,
                          .shared_bytes = choice.shared_bytes(),
                          .overlaps = queue.overlaps};
  const sm80::Params<Inputs, Schedule> params{inputs, Destination::of(problem.out, problem.bias),
                                              choice.layout(), schedule};
  launch_kernel(choice.kernel, params, shape, queue.device, queue.stream);
}

sm80::Fp8Inputs fp8_inputs(const Problem& problem, const plan::sm80::Choice& choice) {
  return {problem.a.codes, problem.b.codes, problem.b.code_stride,
          Scales::of(problem, choice.shape().k_per_scale)};
}

}  // namespace

void launch_matmul(const Problem& problem, const plan::sm80::Launch& launch, const Queue& queue) {
  if (problem.b.is_stack) {
    const auto schedule =
        plan::GroupedSchedule::of(problem.table(), launch.choice.shape().channels, problem.m(),
                                  problem.n(), problem.k(), plan::sm80::kBlockK);
    run(fp8_inputs(problem, launch.choice), problem, schedule, launch.choice, launch.blocks, queue);
    return;
  }
  const auto run_channels = [&](int first, int end, const plan::sm80::Choice& choice, int blocks) {
    const plan::PersistentSchedule schedule(grid_of(choice, problem.m(), end, problem.k(), first),
                                            plan::Multicast::none, blocks);
    if (choice.shape().is_w4a8()) {
      run(problem, problem, schedule, choice, blocks, queue);
    } else {
      run(fp8_inputs(problem, choice), problem, schedule, choice, blocks, queue);
    }
  };
  const plan::sm80::Tail& tail = launch.tail;
  const int tail_start = problem.n() - tail.channels;
  run_channels(0, tail_start, launch.choice, launch.blocks);
  if (tail.channels > 0) run_channels(tail_start, problem.n(), tail.choice, tail.blocks);
}

}  // namespace octavo::gpu

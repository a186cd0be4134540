// Turns a problem and its launch into kernel parameters.
#include <algorithm>
#include <array>
#include <utility>

#include "cuda/launchers.hpp"
#include "cuda/sm80/params.hpp"

namespace octavo::gpu {
namespace {

using plan::sm80::Choice;
using plan::sm80::kKernels;

constexpr auto kLaunchers = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
  return std::array{
      &sm80::launch_kernel<kKernels[kIndex].operands.weights, kKernels[kIndex].operands.tokens>...};
}(std::make_index_sequence<kKernels.size()>());

ConstMatrix as_bytes(const ConstMatrix& rows) {
  const int size = size_of(rows.dtype);
  return {rows.data, DType::int8, rows.rows, rows.cols * size, rows.row_stride * size, 1};
}

sm80::Inputs inputs_of(const Problem& problem, const Choice& choice) {
  const int scale_step = choice.shape().depth() / std::max(choice.stage_scales(), 1);
  return {.tokens = as_bytes(problem.a.codes),
          .weights = problem.b.codes,
          .expert_stride = problem.b.code_stride,
          .scales = Scales::of(problem, scale_step),
          .records = records::layout_of(problem.b),
          .group_scales = problem.b.group_scales,
          .group_zeros = problem.b.group_zeros,
          .zeros = problem.b.zeros,
          .row_sums = problem.a.sums};
}

void run(const Problem& problem, const auto& schedule, const Choice& choice, int blocks,
         const Queue& queue) {
  const LaunchShape shape{.blocks = blocks,
                          .threads = choice.warps() * plan::kWarpSize,
                          .shared_bytes = choice.shared_bytes(),
                          .overlaps = queue.overlaps};
  const sm80::Params params{inputs_of(problem, choice), Destination::of(problem), choice.layout(),
                            sm80::Schedule(schedule)};
  kLaunchers.at(choice.kernel)(choice.kernel, params, shape, queue.device, queue.stream);
}

}  // namespace

void launch_matmul(const Problem& problem, const plan::sm80::Launch& launch, const Queue& queue) {
  if (launch.grouped) {
    const Choice& choice = launch.choice;
    const auto schedule =
        plan::GroupedSchedule::of(problem.table(), choice.channels(), problem.m(), problem.n(),
                                  problem.k(), choice.shape().depth());
    run(problem, schedule, choice, launch.blocks, queue);
    return;
  }
  const auto run_channels = [&](int first, int end, const Choice& choice, int blocks) {
    const plan::PersistentSchedule schedule(choice.grid(problem.m(), end, problem.k(), first),
                                            plan::Multicast::none, blocks);
    run(problem, schedule, choice, blocks, queue);
  };
  const plan::sm80::Tail& tail = launch.tail;
  const int tail_start = problem.n() - tail.channels;
  run_channels(0, tail_start, launch.choice, launch.blocks);
  if (tail.channels > 0) run_channels(tail_start, problem.n(), tail.choice, tail.blocks);
}

}  // namespace octavo::gpu

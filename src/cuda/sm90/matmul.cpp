// Turns a problem and its plan into kernel parameters.
#include <algorithm>

#include "cuda/backend.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/params.hpp"
#include "numeric/view.hpp"

namespace octavo::gpu {
namespace {

/// About what memory delivers between one kernel's last load and the next one's first.
constexpr int kPrefetchBytes = 4'000'000;

sm90::Operand make_operand(const ConstQuantized& matrix, int tile_rows, bool multicast,
                           bool read_once) {
  const int rows = static_cast<int>(matrix.codes.rows);
  const int last_start = (rows - 1) / tile_rows * tile_rows;
  const Box whole_box{multicast ? tile_rows / 2 : tile_rows, plan::kBlockK};
  const Box last_box{rows - last_start, plan::kBlockK};
  const CUtensorMap last = make_tensor_map(matrix.codes, last_box);
  const bool needs_both = rows >= tile_rows && whole_box.rows != last_box.rows;
  return {.whole = needs_both ? make_tensor_map(matrix.codes, whole_box) : last,
          .last = last,
          .scales = matrix.scales,
          .whole_below = rows - rows % tile_rows,
          .last_start = last_start,
          .last_rows = last_box.rows,
          .multicast = multicast,
          .read_once = read_once};
}

sm90::Inputs make_inputs(const MatmulProblem& problem, const plan::Choice& choice,
                         const plan::TileGrid& grid, int blocks) {
  const plan::KernelShape& shape = choice.shape();
  const bool pair_shares_tokens = choice.multicast == plan::Multicast::tokens;
  const bool pair_shares_weights = choice.multicast == plan::Multicast::weights;
  const bool weights_read_once = grid.token_tiles <= (pair_shares_weights ? 2 : 1);
  const int block_cols = static_cast<int>(problem.b.block.cols);
  const int rows_per_block = shape.channels / (pair_shares_weights ? 2 : 1);
  return {
      .tokens = make_operand(problem.a, shape.tokens, pair_shares_tokens, false),
      .weights = make_operand(problem.b, shape.channels, pair_shares_weights, weights_read_once),
      .channels = problem.n(),
      .tokens_per_block = Divisor(static_cast<int>(problem.a.block.rows)),
      .channels_per_block = Divisor(static_cast<int>(problem.b.block.rows)),
      .steps_per_scale = Divisor(ceil_div(block_cols, shape.k_per_scale)),
      .layout = choice.layout(),
      .sharers = pair_shares_tokens || pair_shares_weights ? 2 : 1,
      .prefetch_blocks = std::max(1, kPrefetchBytes / plan::kBlockK / rows_per_block / blocks)};
}

/// TMA wants 16-byte rows. The width is held to that too, so no row ends inside a 16-byte write.
bool tma_can_write(const Matrix& out) {
  return size_of(out.dtype) == 2 && has_aligned_rows(out, 16) && out.cols % 8 == 0 &&
         out.row_stride >= out.cols && out.row_stride < plan::kTmaPitchLimit / 2;
}

}  // namespace

void matmul_sm90(const MatmulProblem& problem, const plan::MatmulPlan& plan,
                 const Context& context) {
  const DeviceScope device(context.device_index);
  const plan::Choice& choice = plan.choice;
  const plan::KernelShape& shape = choice.shape();
  const auto grid = plan::TileGrid::of(shape, problem.m(), problem.n(), problem.k());
  const sm90::Inputs inputs = make_inputs(problem, choice, grid, plan.blocks);
  const sm90::Output output{
      .matrix = problem.out,
      .bias = problem.bias,
      .aligned_quads = has_aligned_rows(problem.out, 4 * size_of(problem.out.dtype))};
  const LaunchShape launch_shape{.blocks = plan.blocks,
                                 .threads = shape.threads(),
                                 .cluster = choice.cluster(),
                                 .shared_bytes = inputs.layout.bytes,
                                 .overlaps = plan.overlaps};

  if (shape.family == plan::Family::split_k) {
    const sm90::SplitKParams params{inputs, output, plan::SplitKSchedule(grid, choice.split)};
    launch_kernel(choice.kernel, params, launch_shape, device, context.stream);
    return;
  }
  const bool stores_panels = tma_can_write(problem.out);
  const Box panel{plan::kWarpRows, panel_cols(shape), swizzles_panels(shape)};
  const sm90::PersistentParams params{
      .inputs = inputs,
      .panels = stores_panels ? make_tensor_map(problem.out, panel) : CUtensorMap{},
      .output = output,
      .schedule = plan::PersistentSchedule(grid, choice.multicast),
      .stores_panels = stores_panels};
  launch_kernel(choice.kernel, params, launch_shape, device, context.stream);
}

}  // namespace octavo::gpu

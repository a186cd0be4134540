#include "cuda/sm90/make_params.hpp"

#include "numeric/view.hpp"
#include "plan/request.hpp"

namespace octavo::gpu::sm90 {
namespace {

/// TMA wants 16-byte rows. The width is held to that too, so no row ends inside a 16-byte write.
bool tma_can_write(const Matrix& out) {
  return size_of(out.dtype) == 2 && has_aligned_rows(out, 16) && out.cols % 8 == 0 &&
         out.row_stride >= out.cols && out.row_stride < plan::kTmaPitchLimit / 2;
}

}  // namespace

Operand make_operand(const ConstMatrix& codes, int tile_rows, bool multicast, const Stack& stack) {
  const int rows = static_cast<int>(codes.rows);
  const int last_start = (rows - 1) / tile_rows * tile_rows;
  const Box whole_box{multicast ? tile_rows / 2 : tile_rows, plan::kBlockK};
  const Box last_box{rows - last_start, plan::kBlockK};
  const CUtensorMap last = make_tensor_map(codes, last_box, stack);
  const bool needs_both = rows >= tile_rows && whole_box.rows != last_box.rows;
  return {.whole = needs_both ? make_tensor_map(codes, whole_box, stack) : last,
          .last = last,
          .whole_below = rows - rows % tile_rows,
          .last_start = last_start,
          .last_rows = last_box.rows,
          .multicast = multicast};
}

Scales make_scales(const MatmulProblem& problem, const plan::KernelShape& shape,
                   std::int64_t expert_stride) {
  const int block_cols = static_cast<int>(problem.b.block.cols);
  return {.tokens = problem.a.scales,
          .weights = problem.b.scales,
          .expert_stride = expert_stride,
          .channels = problem.n(),
          .tokens_per_block = Divisor(static_cast<int>(problem.a.block.rows)),
          .channels_per_block = Divisor(static_cast<int>(problem.b.block.rows)),
          .steps_per_scale = Divisor(ceil_div(block_cols, shape.k_per_scale))};
}

Output make_output(const MatmulProblem& problem) {
  return {.matrix = problem.out,
          .bias = problem.bias,
          .aligned_quads = has_aligned_rows(problem.out, 4 * size_of(problem.out.dtype))};
}

PanelOutput make_panel_output(const MatmulProblem& problem, const plan::KernelShape& shape) {
  const bool by_tma = tma_can_write(problem.out);
  const Box panel{plan::kWarpRows, panel_cols(shape), swizzles_panels(shape)};
  return {make_output(problem), by_tma,
          by_tma ? make_tensor_map(problem.out, panel) : CUtensorMap{}};
}

}  // namespace octavo::gpu::sm90

#include "cuda/sm90/make_params.hpp"

#include <cstdint>

#include "numeric/view.hpp"
#include "plan/request.hpp"

namespace octavo::gpu::sm90 {
namespace {

/// The width is held to 16 bytes too, so that no row ends inside a 16-byte write.
bool tma_can_write(const Matrix& out) {
  return size_of(out.dtype) == 2 && plan::tma_can_read(out) && out.cols % 8 == 0;
}

}  // namespace

Operand make_operand(const ConstMatrix& codes, int tile_rows, bool multicast, const Stack& stack,
                     const Lines& lines) {
  const int rows = static_cast<int>(codes.rows) * lines.rows;
  const int last_start = (rows - 1) / tile_rows * tile_rows;
  const bool swizzled = lines.rows == 1;  // For wgmma. Packed weights go through registers.
  const auto box_of = [&](int height) {
    return Box{height / lines.rows, lines.cols, swizzled, lines.reads_ahead};
  };
  const Box whole_box = box_of(multicast ? tile_rows / 2 : tile_rows);
  const Box last_box = box_of(rows - last_start);
  const CUtensorMap last = make_tensor_map(codes, last_box, stack);
  const bool needs_both = rows >= tile_rows && whole_box.rows != last_box.rows;
  return {.whole = needs_both ? make_tensor_map(codes, whole_box, stack) : last,
          .last = last,
          .whole_below = rows - rows % tile_rows,
          .last_start = last_start,
          .last_rows = rows - last_start,
          .multicast = multicast};
}

TokenScaleMap make_token_scale_map(const MatmulProblem& problem, const plan::KernelShape& shape) {
  const ConstQuantized& a = problem.a;
  // Where a scale spans several steps or tokens, a slot repeats it, and TMA cannot.
  const bool repeats = a.block.rows > 1 || a.block.cols > shape.k_per_scale;
  const int steps = steps_per_slot(shape);
  // TMA is slow to fill a box that is wider than the matrix.
  if (repeats || a.scales.cols < steps || !plan::tma_can_read(a.scales)) return {};
  return {make_tensor_map(a.scales, {shape.tokens, steps, steps == 8}), true};
}

Output make_output(const Matrix& out, const ConstMatrix& bias) {
  return {Destination::of(out, bias), tma_can_write(out)};
}

PanelOutput make_panel_output(const Matrix& out, const ConstMatrix& bias,
                              const plan::KernelShape& shape) {
  constexpr std::int64_t kL2Bytes = 50 << 20;
  const Output output = make_output(out, bias);
  const Box panel = shape.is_w4a8()
                        ? Box{plan::kSlabBoxTokens, plan::kSlabRows}
                        : Box{plan::kWarpRows, panel_cols(shape), swizzles_panels(shape)};
  return {output, out.rows * out.cols * size_of(out.dtype) > kL2Bytes,
          output.aligned_octets ? make_tensor_map(out, panel) : CUtensorMap{}};
}

}  // namespace octavo::gpu::sm90

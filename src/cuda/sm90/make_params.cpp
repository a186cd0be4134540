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

Operand make_operand(const ConstMatrix& codes, int tile_rows, bool multicast, const Stack& stack,
                     const Lines& lines) {
  const int rows = static_cast<int>(codes.rows) * lines.rows;
  const int last_start = (rows - 1) / tile_rows * tile_rows;
  const bool swizzled = lines.rows == 1;  // For wgmma. Packed weights go through registers.
  const Box whole_box{(multicast ? tile_rows / 2 : tile_rows) / lines.rows, lines.cols, swizzled};
  const Box last_box{(rows - last_start) / lines.rows, lines.cols, swizzled};
  const CUtensorMap last = make_tensor_map(codes, last_box, stack);
  const bool needs_both = rows >= tile_rows && whole_box.rows != last_box.rows;
  return {.whole = needs_both ? make_tensor_map(codes, whole_box, stack) : last,
          .last = last,
          .whole_below = rows - rows % tile_rows,
          .last_start = last_start,
          .last_rows = rows - last_start,
          .multicast = multicast};
}

Output make_output(const Matrix& out, const ConstMatrix& bias) {
  return {Destination::of(out, bias), tma_can_write(out)};
}

PanelOutput make_panel_output(const Matrix& out, const ConstMatrix& bias,
                              const plan::KernelShape& shape) {
  const Output output = make_output(out, bias);
  const Box panel = shape.is_w4a8()
                        ? Box{plan::kSlabBoxTokens, plan::kSlabRows}
                        : Box{plan::kWarpRows, panel_cols(shape), swizzles_panels(shape)};
  return {output, output.aligned_octets ? make_tensor_map(out, panel) : CUtensorMap{}};
}

}  // namespace octavo::gpu::sm90

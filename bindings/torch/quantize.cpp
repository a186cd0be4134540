// The operators `octavo::quantize` and `octavo::dequantize`.
#include "octavo/quantize.hpp"

#include <algorithm>
#include <cstdint>
#include <tuple>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "tensor.hpp"

namespace octavo::binding {
namespace {

/// Calls `visit(piece, first_row)` on the whole of a stack of matrices, or on each matrix in turn
/// where a tile would otherwise cross from one into the next.
template <class Visit>
void for_each_piece(const Quantized& all, Sizes sizes, Visit visit) {
  if (!crosses_matrices(sizes, all.block)) return visit(all, 0);
  const std::int64_t rows = sizes.end()[-2];
  const std::int64_t scale_rows = ceil_div(rows, all.block.rows);
  for (std::int64_t index = 0; index < all.codes.rows / rows; ++index) {
    visit(Quantized{slice_rows(all.codes, index * rows, rows),
                    slice_rows(all.scales, index * scale_rows, scale_rows), all.block},
          index * rows);
  }
}

/// Rows adjacent, and each column padded to 16 bytes so that TMA could read it.
Shape column_major_strides(const Shape& shape) {
  Shape strides(shape.size());
  std::int64_t rows = 1;
  for (int axis = static_cast<int>(shape.size()) - 2; axis >= 0; --axis) {
    strides[axis] = rows;
    rows *= std::max<std::int64_t>(shape[axis], 1);
  }
  strides.back() = round_up(rows, 4);
  return strides;
}

std::tuple<Tensor, Tensor> quantize_op(const Tensor& x, std::int64_t block_rows,
                                       std::int64_t block_cols, double floor, bool power_of_two,
                                       bool column_major) {
  Call call({"x"}, x);
  const ConstMatrix source = call.floats({"x"}, x);
  const Block block{block_rows, block_cols};
  ops::check_floats({"x"}, source);
  ops::check_block({"block"}, block);
  const Shape shape = scales_shape(x.sizes(), block);
  const Tensor codes = call.empty(x.sizes(), ScalarType::Float8_e4m3fn);
  const Tensor scales =
      call.empty(shape, ScalarType::Float, column_major ? column_major_strides(shape) : Shape{});
  const Quantized out{call.view({"codes"}, codes, DType::fp8),
                      call.view({"scales"}, scales, DType::fp32), block};
  const QuantizeOptions options{
      .scale_format = power_of_two ? ScaleFormat::ue8m0 : ScaleFormat::fp32,
      .floor = static_cast<float>(floor)};
  for_each_piece(out, x.sizes(), [&](const Quantized& piece, std::int64_t first_row) {
    quantize(slice_rows(source, first_row, piece.codes.rows), piece, options, call.context());
  });
  return {codes, scales};
}

Tensor dequantize_op(const Tensor& codes, const Tensor& scales, std::int64_t block_rows,
                     std::int64_t block_cols, ScalarType type) {
  Call call({"x", "codes"}, codes);
  const Quantized source = call.quantized("x", codes, scales, {block_rows, block_cols});
  const DType dtype = float_dtype_of({"dtype"}, type);
  Tensor result = call.empty(codes.sizes(), type);
  const Matrix out = call.view({"out"}, result, dtype);
  for_each_piece(source, codes.sizes(), [&](const Quantized& piece, std::int64_t first_row) {
    dequantize(piece, slice_rows(out, first_row, piece.codes.rows), call.context());
  });
  return result;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("quantize", TORCH_BOX(&quantize_op));
  library.impl("dequantize", TORCH_BOX(&dequantize_op));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  library.def(
      "quantize(Tensor x, SymInt block_rows, SymInt block_cols, float floor, bool power_of_two, "
      "bool column_major) -> (Tensor, Tensor)");
  library.def(
      "dequantize(Tensor codes, Tensor scales, SymInt block_rows, SymInt block_cols, "
      "ScalarType dtype) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

// The operators that quantise and dequantise.
#include "octavo/quantize.hpp"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "octavo/fused.hpp"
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

/// How every quantiser's arguments end.
struct Format {
  Block block;
  double floor;
  bool power_of_two;
  bool column_major;

  QuantizeOptions options() const {
    return {.scale_format = power_of_two ? ScaleFormat::ue8m0 : ScaleFormat::fp32,
            .floor = static_cast<float>(floor)};
  }
};

using CodesAndScales = std::tuple<Tensor, Tensor>;

/// Has `compute` fill new codes and scales.
template <class Compute>
CodesAndScales fill_new(Call& call, Sizes sizes, const Format& format, Compute compute) {
  ops::check_block({"block"}, format.block);
  const Shape shape = scales_shape(sizes, format.block);
  const Tensor codes = call.empty(sizes, ScalarType::Float8_e4m3fn);
  const Tensor scales = call.empty(shape, ScalarType::Float,
                                   format.column_major ? column_major_strides(shape) : Shape{});
  compute(Quantized{call.fresh_view(codes, DType::fp8), call.fresh_view(scales, DType::fp32),
                    format.block});
  return {codes, scales};
}

CodesAndScales quantize_op(const Tensor& x, std::int64_t block_rows, std::int64_t block_cols,
                           double floor, bool power_of_two, bool column_major) {
  Call call({"x"}, x);
  const ConstMatrix source = call.checked_floats({"x"}, x);
  const Format format{{block_rows, block_cols}, floor, power_of_two, column_major};
  return fill_new(call, x.sizes(), format, [&](const Quantized& out) {
    for_each_piece(out, x.sizes(), [&](const Quantized& piece, std::int64_t first_row) {
      quantize(slice_rows(source, first_row, piece.codes.rows), piece, format.options(),
               call.context());
    });
  });
}

CodesAndScales silu_mul_op(const Tensor& gate_up, const std::optional<Tensor>& counts,
                           std::optional<double> limit, std::int64_t block_cols, double floor,
                           bool power_of_two, bool column_major) {
  Call call({"gate_up"}, gate_up);
  const ConstMatrix source = call.checked_floats({"gate_up"}, gate_up);
  const Format format{{1, block_cols}, floor, power_of_two, column_major};
  SiluMulOptions options{.limit = limit, .quantize = format.options()};
  if (counts) {
    check_axes({"gate_up"}, gate_up, 3, 3);
    check_sizes({"counts"}, *counts, {gate_up.size(0)});
    options.counts = call.indices({"counts"}, *counts);
  }
  return fill_new(
      call, with_last_axis(gate_up.sizes(), source.cols / 2), format,
      [&](const Quantized& out) { silu_mul_quantize(source, out, options, call.context()); });
}

CodesAndScales rms_norm_op(const Tensor& x, const Tensor& weight,
                           const std::optional<Tensor>& residual, double epsilon,
                           std::int64_t block_cols, double floor, bool power_of_two,
                           bool column_major) {
  Call call({"x"}, x);
  const ConstMatrix source = call.checked_floats({"x"}, x);
  check_sizes({"weight"}, weight, {source.cols});
  const ConstMatrix gains = call.floats({"weight"}, weight);
  const Format format{{1, block_cols}, floor, power_of_two, column_major};
  return fill_new(call, x.sizes(), format, [&](const Quantized& out) {
    call.update_if_given({"residual"}, residual, x.sizes(), [&](const std::optional<Matrix>& view) {
      rms_norm_quantize(source, gains, out, {static_cast<float>(epsilon), view, format.options()},
                        call.context());
    });
  });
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
  library.impl("silu_mul_quantize", TORCH_BOX(&silu_mul_op));
  library.impl("rms_norm_quantize", TORCH_BOX(&rms_norm_op));
  library.impl("dequantize", TORCH_BOX(&dequantize_op));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  const auto define = [&](const std::string& start) {
    library.def((start + ", SymInt block_cols, float floor, bool power_of_two, bool column_major) "
                         "-> (Tensor, Tensor)")
                    .c_str());
  };
  define("quantize(Tensor x, SymInt block_rows");
  define("silu_mul_quantize(Tensor gate_up, Tensor? counts, float? limit");
  define("rms_norm_quantize(Tensor x, Tensor weight, Tensor(a!)? residual, float epsilon");
  library.def(
      "dequantize(Tensor codes, Tensor scales, SymInt block_rows, SymInt block_cols, "
      "ScalarType dtype) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

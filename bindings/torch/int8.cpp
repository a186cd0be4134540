// The operators that quantise rows to INT8.
#include "octavo/int8.hpp"

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>

#include "tensor.hpp"

namespace octavo::binding {
namespace {

/// The codes, and the scales. Python makes the tensor for the sums, if they are wanted.
using Outputs = std::tuple<Tensor, Tensor>;
using ScaleDtype = std::optional<ScalarType>;

template <class Compute>
Outputs fill_new(Call& call, Sizes sizes, const OptionalTensor& sums, ScaleDtype wanted,
                 const Compute& compute) {
  const ScalarType type = wanted.value_or(ScalarType::Float);
  const DType dtype = float_dtype_of({"scale_dtype"}, type);
  const Tensor codes = call.empty(sizes, ScalarType::Char);
  const Tensor scales = call.empty(with_last_axis(sizes, 1), type);
  Int8Rows out{call.fresh_view(codes, DType::int8), call.fresh_view(scales, dtype)};
  if (sums) out.sums = call.column({"sums"}, *sums, sizes);
  compute(out);
  return {codes, scales};
}

Outputs quantize_op(const Tensor& x, double floor, const OptionalTensor& sums, ScaleDtype type) {
  Call call({"x"}, x);
  const ConstMatrix source = call.checked_floats({"x"}, x);
  return fill_new(call, x.sizes(), sums, type, [&](const Int8Rows& out) {
    quantize_int8(source, out, {static_cast<float>(floor)}, call.context());
  });
}

Outputs silu_mul_op(const Tensor& gate_up, std::optional<double> limit, double floor,
                    const OptionalTensor& sums, ScaleDtype type) {
  Call call({"gate_up"}, gate_up);
  const ConstMatrix source = call.checked_floats({"gate_up"}, gate_up);
  return fill_new(
      call, with_last_axis(gate_up.sizes(), source.cols / 2), sums, type, [&](const Int8Rows& out) {
        silu_mul_quantize_int8(source, out, {limit, {static_cast<float>(floor)}}, call.context());
      });
}

Outputs rms_norm_op(const Tensor& x, const Tensor& weight, const OptionalTensor& residual,
                    double epsilon, double floor, const OptionalTensor& sums, ScaleDtype type) {
  Call call({"x"}, x);
  const ConstMatrix source = call.checked_floats({"x"}, x);
  check_sizes({"weight"}, weight, {source.cols});
  const ConstMatrix gains = call.floats({"weight"}, weight);
  return fill_new(call, x.sizes(), sums, type, [&](const Int8Rows& out) {
    call.update_if_given({"residual"}, residual, x.sizes(), [&](const std::optional<Matrix>& view) {
      const RmsNormInt8Options options{
          static_cast<float>(epsilon), view, {static_cast<float>(floor)}};
      rms_norm_quantize_int8(source, gains, out, options, call.context());
    });
  });
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("quantize_int8", TORCH_BOX(&quantize_op));
  library.impl("silu_mul_quantize_int8", TORCH_BOX(&silu_mul_op));
  library.impl("rms_norm_quantize_int8", TORCH_BOX(&rms_norm_op));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  const auto define = [&](const std::string& start) {
    library.def(
        (start + ", float floor, Tensor(b!)? sums, ScalarType? scale_dtype) -> (Tensor, Tensor)")
            .c_str());
  };
  define("quantize_int8(Tensor x");
  define("silu_mul_quantize_int8(Tensor gate_up, float? limit");
  define("rms_norm_quantize_int8(Tensor x, Tensor weight, Tensor(a!)? residual, float epsilon");
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

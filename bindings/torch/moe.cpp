// The operator `octavo::moe`, and its variants.
#include "ops/moe.hpp"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "weight.hpp"

namespace octavo::binding {
namespace {

using std::int64_t;
using OutDtype = std::optional<ScalarType>;

/// A checked call, which only lacks a place for its results.
struct Layer {
  Call& call;
  const Tensor& x;
  ops::Moe moe;
  Shape shape;
  ScalarType usual_type;

  auto computing() const {
    return [this](const Matrix& out) { moe.run(out, call.workspace(moe.workspace_bytes())); };
  }
};

/// The ways to finish an operator. `result` is the tensor to fill, or the type of a new one.
struct Run {
  static Tensor finish(const Layer& layer, OutDtype result) {
    return layer.call.fill_new(layer.shape, result.value_or(layer.usual_type), layer.computing());
  }

  static void finish(const Layer& layer, const Tensor& result) {
    layer.call.update({"out"}, result, layer.shape, layer.computing());
  }
};

/// A schema cannot say that two arguments may be one tensor.
struct RunInPlace {
  static void finish(const Layer& layer, OutDtype /*result*/) { Run::finish(layer, layer.x); }
};

/// For layers that Python runs itself.
struct Check {
  static void finish(const Layer& /*layer*/, OutDtype result) {
    if (result) float_dtype_of({"out_dtype"}, *result);
  }
};

struct Explain {
  static std::string finish(const Layer& layer, OutDtype /*result*/) {
    return layer.moe.describe();
  }
};

/// The core refuses a value that is none of the enumeration's.
template <class Enum>
Enum as_enum(int64_t value) {
  return static_cast<Enum>(std::min<std::uint64_t>(value, UINT8_MAX));
}

std::optional<ConstMatrix> bias_of(Call& call, const Name& name, const OptionalTensor& bias) {
  if (!bias) return std::nullopt;
  check_axes(name, *bias, 2, 2);
  return call.floats(name, *bias);
}

std::optional<ConstMatrix> expert_map_of(Call& call, const OptionalTensor& map) {
  if (!map) return std::nullopt;
  check_axes({"expert_map"}, *map, 1, 1);
  return call.indices({"expert_map"}, *map);
}

/// Without scales, `x` holds unquantised values.
template <class Finisher, class Result>
auto moe_op(const Tensor& x, const OptionalTensor& x_scales, int64_t x_block_cols,
            const Tensor& ids, const Tensor& weights, const Tensor& up_codes,
            const Tensor& up_scales, const OptionalTensor& up_group_scales,
            const OptionalTensor& up_zeros, int64_t up_format, int64_t up_rows, int64_t up_cols,
            int64_t up_block_rows, int64_t up_block_cols, const Tensor& down_codes,
            const Tensor& down_scales, const OptionalTensor& down_group_scales,
            const OptionalTensor& down_zeros, int64_t down_format, int64_t down_rows,
            int64_t down_cols, int64_t down_block_rows, int64_t down_block_cols,
            const OptionalTensor& up_bias, const OptionalTensor& down_bias,
            const OptionalTensor& expert_map, int64_t input_format, int64_t function,
            int64_t layout, double alpha, double up_offset, double gate_cap, double up_cap,
            std::optional<double> limit, int64_t first_expert, bool weights_on_input, double scale,
            bool combine, bool batch_invariant, int64_t max_sms, const Result& result) {
  Call call({"x"}, x);
  ConstQuantized inputs = x_scales ? call.quantized("x", x, *x_scales, {1, x_block_cols})
                                   : Quantized{call.floats({"x"}, x), {}, {}};
  if (batch_invariant) inputs.codes = call.on_fast_path({"x"}, x, inputs.codes);
  const ops::MoeInputs tokens = x_scales ? ops::MoeInputs(inputs) : ops::MoeInputs(inputs.codes);
  const Routing routing{call.indices({"expert_ids"}, ids),
                        call.floats({"expert_weights"}, weights)};
  check_sizes({"expert_ids"}, ids, with_last_axis(x.sizes(), routing.ids.cols));
  check_sizes({"expert_weights"}, weights, ids.sizes());
  const WeightArguments up{up_codes,  up_scales, up_group_scales, up_zeros,
                           up_format, up_rows,   up_cols,         {up_block_rows, up_block_cols}};
  const WeightArguments down{
      down_codes,  down_scales, down_group_scales, down_zeros,
      down_format, down_rows,   down_cols,         {down_block_rows, down_block_cols}};
  const Weight first = up.stack(call, "gate_up");
  const Weight second = down.stack(call, "down");
  const MoeOptions options{.limit = limit,
                           .first_expert = first_expert,
                           .matmul = {batch_invariant, narrowed(max_sms)},
                           .input_format = input_format_of(input_format),
                           .gate = {.function = as_enum<Gate::Function>(function),
                                    .layout = as_enum<Gate::Layout>(layout),
                                    .alpha = static_cast<float>(alpha),
                                    .up_offset = static_cast<float>(up_offset),
                                    .gate_cap = static_cast<float>(gate_cap),
                                    .up_cap = static_cast<float>(up_cap)},
                           .gate_up_bias = bias_of(call, {"gate_up_bias"}, up_bias),
                           .down_bias = bias_of(call, {"down_bias"}, down_bias),
                           .expert_map = expert_map_of(call, expert_map),
                           .weights_on_input = weights_on_input,
                           .scale = static_cast<float>(scale),
                           .combine = combine};
  const auto unasked =
      input_format == kQuantizeInputs ? ops::Unasked::quantize : ops::Unasked::choose;
  Shape shape(x.sizes().begin(), x.sizes().end());
  if (!combine) shape.insert(shape.end() - 1, routing.ids.cols);
  return Finisher::finish(
      {.call = call,
       .x = x,
       .moe = ops::Moe(tokens, routing, first, second, options, call.context(), unasked),
       .shape = std::move(shape),
       .usual_type = x_scales ? ScalarType::BFloat16 : x.scalar_type()},
      result);
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("moe", TORCH_BOX(&(moe_op<Run, OutDtype>)));
  library.impl("moe_out", TORCH_BOX(&(moe_op<Run, Tensor>)));
  library.impl("moe_in_place", TORCH_BOX(&(moe_op<RunInPlace, OutDtype>)));
  library.impl("explain_moe", TORCH_BOX(&(moe_op<Explain, OutDtype>)));
  library.impl("check_moe", TORCH_BOX(&(moe_op<Check, OutDtype>)));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  const std::string rest =
      " x, Tensor? x_scales, SymInt x_block_cols, Tensor expert_ids, Tensor expert_weights, " +
      WeightArguments::schema("gate_up") + WeightArguments::schema("down") +
      "Tensor? gate_up_bias, Tensor? down_bias, Tensor? expert_map, int input_format, "
      "int function, int layout, float alpha, float up_offset, float gate_cap, float up_cap, "
      "float? limit, int first_expert, bool weights_on_input, float scale, bool combine, "
      "bool batch_invariant, int max_sms, ";
  library.def(("moe(Tensor" + rest + "ScalarType? out_dtype) -> Tensor").c_str());
  library.def(("moe_out(Tensor" + rest + "Tensor(a!) out) -> ()").c_str());
  library.def(("moe_in_place(Tensor(a!)" + rest + "ScalarType? out_dtype) -> ()").c_str());
  library.def(("explain_moe(Tensor" + rest + "ScalarType? out_dtype) -> str").c_str());
  library.def(("check_moe(Tensor" + rest + "ScalarType? out_dtype) -> ()").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

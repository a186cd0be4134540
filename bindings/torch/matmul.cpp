// The FP8 operators `octavo::matmul` and `octavo::linear`, and their forms for tests and tuning.
#include <cstdint>
#include <optional>

#include "layer.hpp"

namespace octavo::binding {
namespace {

using std::int64_t;

ConstQuantized weight_of(Call& call, std::string_view name, const Tensor& codes,
                         const Tensor& scales, const Block& block) {
  const ConstQuantized weight = call.quantized(name, codes, scales, block);
  check_axes({name}, codes, 2, 2);
  return weight;
}

template <class Finisher, class Result, class... Rest>
auto matmul_op(const Tensor& a, const Tensor& a_scales, int64_t a_block_rows, int64_t a_block_cols,
               const Tensor& b, const Tensor& b_scales, int64_t b_block_rows, int64_t b_block_cols,
               const Result& result, const std::optional<Tensor>& bias, bool batch_invariant,
               int64_t max_sms, bool constant_weights, Rest... rest) {
  Call call({"a", "codes"}, a);
  ConstQuantized activations = call.quantized("a", a, a_scales, {a_block_rows, a_block_cols});
  if (crosses_matrices(a.sizes(), activations.block)) {
    ops::refuse({"a", "block"}, "expected a height that divides each batch's rows, got ",
                a_block_rows);
  }
  const ConstQuantized weight = weight_of(call, "b", b, b_scales, {b_block_rows, b_block_cols});
  const Layer layer(call, a, weight, weight.codes.rows, bias, batch_invariant, max_sms,
                    constant_weights);
  if (batch_invariant) activations.codes = call.on_fast_path({"a", "codes"}, a, activations.codes);
  return Finisher::finish(layer, activations, result, rest...);
}

template <class Result>
auto linear_op(const Tensor& x, const Tensor& codes, const Tensor& scales, int64_t block_rows,
               int64_t block_cols, const Result& result, const std::optional<Tensor>& bias,
               bool batch_invariant, int64_t max_sms) {
  Call call({"x"}, x);
  const ConstMatrix activations = call.floats({"x"}, x);
  const ConstQuantized weight = weight_of(call, "weight", codes, scales, {block_rows, block_cols});
  return Layer(call, x, weight, weight.codes.rows, bias, batch_invariant, max_sms)
      .apply(activations, x.scalar_type(), result);
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("matmul", TORCH_BOX(&(matmul_op<Multiply, OutDtype>)));
  library.impl("matmul_out", TORCH_BOX(&(matmul_op<Multiply, Tensor>)));
  library.impl("list_plans", TORCH_BOX(&(matmul_op<ListPlans, OutDtype>)));
  library.impl("run_plan", TORCH_BOX(&(matmul_op<RunPlan, Tensor, int64_t>)));
  library.impl("linear", TORCH_BOX(&linear_op<OutDtype>));
  library.impl("linear_out", TORCH_BOX(&linear_op<Tensor>));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  define_layer(library, "", quantized_schema("a"), quantized_schema("b"));
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

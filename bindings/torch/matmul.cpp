// The operators `octavo::matmul` and `octavo::linear`, and their forms for tests and tuning.
#include "ops/matmul.hpp"

#include <cstdint>
#include <optional>
#include <string>

#include "octavo/linear.hpp"
#include "ops/target.hpp"
#include "tensor.hpp"

namespace octavo::binding {
namespace {

using std::int64_t;
using OutDtype = std::optional<ScalarType>;

/// What `matmul` and `linear` share: the weights, the options, and the way out.
struct Layer {
  Layer(Call& call, const Tensor& input, std::string_view name, const Tensor& codes,
        const Tensor& scales, const Block& block)
      : call(call), weight(call.quantized(name, codes, scales, block)) {
    check_axes({name}, codes, 2, 2);
    out_shape = with_last_axis(input.sizes(), weight.codes.rows);
  }

  void set_options(const std::optional<Tensor>& bias, bool batch_invariant, int64_t max_sms) {
    options.batch_invariant = batch_invariant;
    options.max_sms = narrowed(max_sms);
    if (bias) {
      check_sizes({"bias"}, *bias, {weight.codes.rows});
      options.bias = call.floats({"bias"}, *bias);
    }
  }

  template <class Compute>
  Tensor deliver(OutDtype wanted, Compute compute) const {
    return call.fill_new(out_shape, wanted.value_or(default_type), compute);
  }

  template <class Compute>
  void deliver(const Tensor& out, Compute compute) const {
    call.update({"out"}, out, out_shape, compute);
  }

  Call& call;
  ConstQuantized weight;
  MatmulOptions options;
  Shape out_shape;
  ScalarType default_type = ScalarType::BFloat16;
};

/// Reads a matmul's arguments, then leaves the rest to `kFinish`.
template <auto kFinish, class Result, class... Rest>
auto matmul_op(const Tensor& a, const Tensor& a_scales, int64_t a_block_rows, int64_t a_block_cols,
               const Tensor& b, const Tensor& b_scales, int64_t b_block_rows, int64_t b_block_cols,
               const Result& result, const std::optional<Tensor>& bias, bool batch_invariant,
               int64_t max_sms, Rest... rest) {
  Call call({"a", "codes"}, a);
  ConstQuantized activations = call.quantized("a", a, a_scales, {a_block_rows, a_block_cols});
  if (crosses_matrices(a.sizes(), activations.block)) {
    ops::refuse({"a", "block"}, "expected a height that divides each batch's rows, got ",
                a_block_rows);
  }
  Layer layer(call, a, "b", b, b_scales, {b_block_rows, b_block_cols});
  layer.set_options(bias, batch_invariant, max_sms);
  if (batch_invariant) activations.codes = call.on_fast_path({"a", "codes"}, a, activations.codes);
  return kFinish(activations, layer, result, rest...);
}

template <class Result>
auto multiply(const ConstQuantized& a, const Layer& layer, const Result& result) {
  return layer.deliver(result, [&](const Matrix& out) {
    matmul(a, layer.weight, out, layer.options, layer.call.context());
  });
}

/// One line for the chosen plan, then one for every plan that `run_plan` can force.
std::string list_plans(const ConstQuantized& a, const Layer& layer, OutDtype type) {
  std::string lines;
  layer.deliver(type, [&](const Matrix& out) {
    const Context& context = layer.call.context();
    lines = explain_matmul(a, layer.weight, out, layer.options, context);
    const MatmulProblem problem = ops::check_matmul(a, layer.weight, out, layer.options);
    for (const plan::MatmulPlan& plan : plan::all_plans(problem, ops::target_of(context))) {
      lines += '\n' + describe(plan);
    }
  });
  return lines;
}

void run_plan(const ConstQuantized& a, const Layer& layer, const Tensor& result, int64_t index) {
  layer.deliver(result, [&](const Matrix& out) {
    const Context& context = layer.call.context();
    const MatmulProblem problem = ops::check_matmul(a, layer.weight, out, layer.options);
    ops::run_plan(problem, plan::all_plans(problem, ops::target_of(context)).at(index), context);
  });
}

template <class Result>
auto linear_op(const Tensor& x, const Tensor& weight, const Tensor& scales, int64_t block_rows,
               int64_t block_cols, const Result& result, const std::optional<Tensor>& bias,
               bool batch_invariant, int64_t max_sms) {
  Call call({"x"}, x);
  const ConstMatrix activations = call.floats({"x"}, x);
  Layer layer(call, x, "weight", weight, scales, {block_rows, block_cols});
  layer.set_options(bias, batch_invariant, max_sms);
  layer.default_type = x.scalar_type();
  const auto workspace = call.workspace(linear_workspace_bytes(activations, layer.weight));
  return layer.deliver(result, [&](const Matrix& out) {
    linear(activations, layer.weight, out, workspace, layer.options, call.context());
  });
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("matmul", TORCH_BOX(&(matmul_op<multiply<OutDtype>, OutDtype>)));
  library.impl("matmul_out", TORCH_BOX(&(matmul_op<multiply<Tensor>, Tensor>)));
  library.impl("list_plans", TORCH_BOX(&(matmul_op<list_plans, OutDtype>)));
  library.impl("run_plan", TORCH_BOX(&(matmul_op<run_plan, Tensor, int64_t>)));
  library.impl("linear", TORCH_BOX(&linear_op<OutDtype>));
  library.impl("linear_out", TORCH_BOX(&linear_op<Tensor>));
}

}  // namespace

// PyTorch takes a fraction of a microsecond to parse each argument, and a whole one for a dtype.
// So the options come last, where most calls leave them out, and the usual dtype is None.
STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  const std::string b = "Tensor b, Tensor b_scales, SymInt b_block_rows, SymInt b_block_cols, ";
  const std::string quantized =
      "(Tensor a, Tensor a_scales, SymInt a_block_rows, SymInt a_block_cols, " + b;
  const std::string unquantized = "(Tensor x, " + b;
  const std::string options = "Tensor? bias=None, bool batch_invariant=False, int max_sms=0";
  const std::string returning = "ScalarType? out_dtype, " + options;
  const std::string filling = "Tensor(a!) out, " + options;
  library.def(("matmul" + quantized + returning + ") -> Tensor").c_str());
  library.def(("matmul_out" + quantized + filling + ") -> ()").c_str());
  library.def(("list_plans" + quantized + returning + ") -> str").c_str());
  library.def(("run_plan" + quantized + filling + ", int index=0) -> ()").c_str());
  library.def(("linear" + unquantized + returning + ") -> Tensor").c_str());
  library.def(("linear_out" + unquantized + filling + ") -> ()").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

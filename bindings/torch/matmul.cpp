// The operators `octavo::matmul` and `octavo::linear`, and their forms for tests and tuning.
#include "ops/matmul.hpp"

#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "numeric/integer.hpp"
#include "octavo/linear.hpp"
#include "ops/target.hpp"
#include "tensor.hpp"

namespace octavo::binding {
namespace {

using std::int64_t;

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
    options.max_sms = static_cast<int>(std::clamp(max_sms, -kMaxExtent, kMaxExtent));
    if (bias) {
      check_sizes({"bias"}, *bias, {weight.codes.rows});
      options.bias = call.floats({"bias"}, *bias);
    }
  }

  /// Has `compute` fill a new tensor.
  template <class Compute>
  Tensor deliver(ScalarType type, Compute compute) const {
    const DType dtype = float_dtype_of({"out_dtype"}, type);
    Tensor out = call.empty(out_shape, type);
    compute(call.view({"out"}, out, dtype));
    return out;
  }

  /// Has `compute` fill `out`, by way of a copy if it has no view.
  template <class Compute>
  void deliver(Tensor out, Compute compute) const {
    check_sizes({"out"}, out, out_shape);
    const ScalarType type = out.scalar_type();
    if (const auto view = call.try_view({"out"}, out, float_dtype_of({"out"}, type))) {
      compute(*view);
    } else {
      call.check_apart({"out"}, out);
      torch::stable::copy_(out, deliver(type, compute));
    }
  }

  Call& call;
  ConstQuantized weight;
  MatmulOptions options;
  Shape out_shape;
};

/// Reads a matmul's arguments, then leaves the rest to `kFinish`.
template <auto kFinish, class... Rest>
auto matmul_op(const Tensor& a, const Tensor& a_scales, int64_t a_block_rows, int64_t a_block_cols,
               const Tensor& b, const Tensor& b_scales, int64_t b_block_rows, int64_t b_block_cols,
               const std::optional<Tensor>& bias, bool batch_invariant, int64_t max_sms,
               const Rest&... rest) {
  Call call({"a", "codes"}, a);
  ConstQuantized activations = call.quantized("a", a, a_scales, {a_block_rows, a_block_cols});
  if (crosses_matrices(a.sizes(), activations.block)) {
    ops::refuse({"a", "block"}, "expected a height that divides each batch's rows, got ",
                a_block_rows);
  }
  Layer layer(call, a, "b", b, b_scales, {b_block_rows, b_block_cols});
  layer.set_options(bias, batch_invariant, max_sms);
  // Otherwise the layout of a batch could send its rows to another kernel than they take alone.
  if (batch_invariant && call.context().kind == DeviceKind::cuda &&
      !plan::tma_can_read(activations.codes)) {
    activations.codes = call.aligned_copy({"a", "codes"}, a);
  }
  return kFinish(activations, layer, rest...);
}

template <class Result>
auto multiply(const ConstQuantized& a, const Layer& layer, const Result& result) {
  return layer.deliver(result, [&](const Matrix& out) {
    matmul(a, layer.weight, out, layer.options, layer.call.context());
  });
}

/// One line for the chosen plan, then one for every plan that `run_plan` can force.
std::string list_plans(const ConstQuantized& a, const Layer& layer, ScalarType type) {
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
               int64_t block_cols, const std::optional<Tensor>& bias, bool batch_invariant,
               int64_t max_sms, const Result& result) {
  Call call({"x"}, x);
  const ConstMatrix activations = call.floats({"x"}, x);
  Layer layer(call, x, "weight", weight, scales, {block_rows, block_cols});
  layer.set_options(bias, batch_invariant, max_sms);
  const std::size_t bytes = linear_workspace_bytes(activations, layer.weight);
  // PyTorch's allocator orders reuse by stream, so this may be freed while the kernels still run.
  const Tensor workspace = call.empty({static_cast<int64_t>(bytes)}, ScalarType::Byte);
  return layer.deliver(result, [&](const Matrix& out) {
    linear(activations, layer.weight, out, {static_cast<std::byte*>(workspace.data_ptr()), bytes},
           layer.options, call.context());
  });
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("matmul", TORCH_BOX(&(matmul_op<multiply<ScalarType>, ScalarType>)));
  library.impl("matmul_out", TORCH_BOX(&(matmul_op<multiply<Tensor>, Tensor>)));
  library.impl("list_plans", TORCH_BOX(&(matmul_op<list_plans, ScalarType>)));
  library.impl("run_plan", TORCH_BOX(&(matmul_op<run_plan, Tensor, int64_t>)));
  library.impl("linear", TORCH_BOX(&linear_op<ScalarType>));
  library.impl("linear_out", TORCH_BOX(&linear_op<Tensor>));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  const std::string layer =
      "Tensor b, Tensor b_scales, SymInt b_block_rows, SymInt b_block_cols, Tensor? bias, "
      "bool batch_invariant, int max_sms, ";
  const std::string quantized =
      "(Tensor a, Tensor a_scales, SymInt a_block_rows, SymInt a_block_cols, " + layer;
  const std::string unquantized = "(Tensor x, " + layer;
  for (const std::string& schema : {
           "matmul" + quantized + "ScalarType out_dtype) -> Tensor",
           "matmul_out" + quantized + "Tensor(a!) out) -> ()",
           "list_plans" + quantized + "ScalarType out_dtype) -> str",
           "run_plan" + quantized + "Tensor(a!) out, int index) -> ()",
           "linear" + unquantized + "ScalarType out_dtype) -> Tensor",
           "linear_out" + unquantized + "Tensor(a!) out) -> ()",
       }) {
    library.def(schema.c_str());
  }
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

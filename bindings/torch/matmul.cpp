// The dense operators, for weights of any format, and their forms for tests and tuning.
#include "ops/matmul.hpp"

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "ops/linear.hpp"
#include "ops/target.hpp"
#include "weight.hpp"

namespace octavo::binding {
namespace {

using std::int64_t;
using OutDtype = std::optional<ScalarType>;

/// `result` is the tensor to fill, or the type of a new one.
Tensor deliver(Call& call, Sizes shape, OutDtype result, ScalarType usual, const auto& compute) {
  return call.fill_new(shape, result.value_or(usual), compute);
}

void deliver(Call& call, Sizes shape, const Tensor& result, ScalarType /*usual*/,
             const auto& compute) {
  call.update({"out"}, result, shape, compute);
}

MatmulOptions options_of(Call& call, const Weight& weight, const OptionalTensor& bias,
                         bool batch_invariant, int64_t max_sms) {
  MatmulOptions options{.batch_invariant = batch_invariant, .max_sms = narrowed(max_sms)};
  if (bias) {
    check_sizes({"bias"}, *bias, {weight.parts().rows});
    options.bias = call.floats({"bias"}, *bias);
  }
  return options;
}

/// `ops::Linear`'s counterpart for inputs that come quantised.
struct Matmul {
  Problem problem;
  Context context;

  plan::Plan best_plan() const { return plan::best_plan(problem, ops::target_of(context)); }

  std::vector<plan::Plan> all_plans() const {
    return plan::all_plans(plan::Request::of(problem, ops::target_of(context)));
  }

  void run(std::span<std::byte> /*workspace*/, int64_t forced) const {
    ops::run_plan(problem, forced >= 0 ? all_plans().at(forced) : best_plan(), context);
  }
};

/// The ways to finish an operator. `job_for` checks the call, given its output.
struct Run {
  static auto finish(Call& call, Sizes shape, const auto& result, ScalarType usual,
                     std::size_t workspace_bytes, int64_t plan, const auto& job_for) {
    const auto workspace = call.workspace(workspace_bytes);
    return deliver(call, shape, result, usual,
                   [&](const Matrix& out) { job_for(out).run(workspace, plan); });
  }
};

/// A line for the chosen plan, then one for each that `plan` can force. Each starts with the
/// microseconds that the cost model expects.
struct ListPlans {
  static std::string finish(Call& call, Sizes shape, OutDtype result, ScalarType usual,
                            std::size_t /*workspace_bytes*/, int64_t /*plan*/,
                            const auto& job_for) {
    std::string lines;
    const auto add = [&](const plan::Plan& each) {
      lines += std::to_string(each.microseconds()) + ' ' + describe(each) + '\n';
    };
    deliver(call, shape, result, usual, [&](const Matrix& out) {
      const auto job = job_for(out);
      add(job.best_plan());
      for (const plan::Plan& each : job.all_plans()) add(each);
    });
    return lines;
  }
};

template <class Finisher, class Result>
auto matmul_op(const Tensor& a, const Tensor& a_scales, const OptionalTensor& a_sums,
               int64_t a_block_rows, int64_t a_block_cols, const Tensor& codes,
               const Tensor& scales, const OptionalTensor& group_scales,
               const OptionalTensor& zeros, int64_t format, int64_t rows, int64_t cols,
               int64_t block_rows, int64_t block_cols, const Result& result,
               const OptionalTensor& bias, bool batch_invariant, int64_t max_sms,
               bool constant_weights, const OptionalTensor& c, int64_t plan) {
  Call call({"a", "codes"}, a);
  const Weight b = WeightArguments{codes,  scales, group_scales, zeros,
                                   format, rows,   cols,         {block_rows, block_cols}}
                       .matrix(call, "b");
  MatmulOptions options = options_of(call, b, bias, batch_invariant, max_sms);
  // The promise does not cover a copy that this call has just queued.
  options.constant_weights = constant_weights && !call.has_copies();
  const auto finish = [&](const auto& tokens) {
    const Shape shape = with_last_axis(a.sizes(), b.parts().rows);
    if (c) check_sizes({"c"}, *c, shape);
    const auto job_for = [&](const Matrix& out) {
      const Problem problem = ops::check_matmul(tokens, b, out, options);
      // `c` is viewed only now, as an output that has no view must lie apart from all that were.
      return Matmul{c ? ops::with_addend(problem, call.floats({"c"}, *c)) : problem,
                    call.context()};
    };
    return Finisher::finish(call, shape, result, ScalarType::BFloat16, 0, plan, job_for);
  };
  if (format::description_of(b.parts().format).byte_tokens == DType::int8) {
    return finish(call.int8_rows("a", a, a_scales, a_sums));
  }
  ConstQuantized tokens = call.quantized("a", a, a_scales, {a_block_rows, a_block_cols});
  if (crosses_matrices(a.sizes(), tokens.block)) {
    ops::refuse({"a", "block"}, "expected a height that divides each batch's rows, got ",
                a_block_rows);
  }
  if (batch_invariant) tokens.codes = call.on_fast_path({"a", "codes"}, a, tokens.codes);
  return finish(tokens);
}

template <class Finisher, class Result>
auto linear_op(const Tensor& x, const Tensor& codes, const Tensor& scales,
               const OptionalTensor& group_scales, const OptionalTensor& zeros, int64_t format,
               int64_t rows, int64_t cols, int64_t block_rows, int64_t block_cols,
               int64_t input_format, const Result& result, const OptionalTensor& bias,
               bool batch_invariant, int64_t max_sms, int64_t plan) {
  Call call({"x"}, x);
  ConstMatrix inputs = call.checked_floats({"x"}, x);
  const Weight weight = WeightArguments{codes,  scales, group_scales, zeros,
                                        format, rows,   cols,         {block_rows, block_cols}}
                            .matrix(call, "weight");
  MatmulOptions options = options_of(call, weight, bias, batch_invariant, max_sms);
  options.input_format = input_format_of(input_format);
  const auto unasked =
      input_format == kQuantizeInputs ? ops::Unasked::quantize : ops::Unasked::choose;
  const ConstMatrix given = inputs;
  // A matmul may read them as they are, and a copy costs far less than its slow kernel.
  if (unasked == ops::Unasked::choose && inputs.dtype != DType::fp32) {
    inputs = call.on_fast_path({"x"}, x, inputs);
  }
  return Finisher::finish(
      call, with_last_axis(x.sizes(), weight.parts().rows), result, x.scalar_type(),
      linear_workspace_bytes(inputs, weight, options), plan, [&](const Matrix& out) {
        if (given.data != inputs.data) ops::check_writable({"out"}, out, {{{"x"}, given}});
        return ops::Linear(inputs, weight, out, options, call.context(), unasked);
      });
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("matmul", TORCH_BOX(&(matmul_op<Run, OutDtype>)));
  library.impl("matmul_out", TORCH_BOX(&(matmul_op<Run, Tensor>)));
  library.impl("matmul_plans", TORCH_BOX(&(matmul_op<ListPlans, OutDtype>)));
  library.impl("linear", TORCH_BOX(&(linear_op<Run, OutDtype>)));
  library.impl("linear_out", TORCH_BOX(&(linear_op<Run, Tensor>)));
  library.impl("linear_plans", TORCH_BOX(&(linear_op<ListPlans, OutDtype>)));
}

/// PyTorch takes a fraction of a microsecond to parse each argument, and a whole one for a dtype.
/// So the options come last, where most calls leave them out, and the usual dtype is None.
void define(torch::stable::detail::StableLibrary& library, const std::string& name,
            const std::string& operands, const std::string& own_options) {
  const std::string options = "Tensor? bias=None, bool batch_invariant=False, int max_sms=0, " +
                              own_options + "int plan=-1)";
  const std::string returning = '(' + operands + "ScalarType? out_dtype, " + options;
  library.def((name + returning + " -> Tensor").c_str());
  library.def((name + "_out(" + operands + "Tensor(a!) out, " + options + " -> ()").c_str());
  library.def((name + "_plans" + returning + " -> str").c_str());
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  define(library, "matmul",
         "Tensor a, Tensor a_scales, Tensor? a_sums, SymInt a_block_rows, SymInt a_block_cols, " +
             WeightArguments::schema("b"),
         "bool constant_weights=False, Tensor? c=None, ");
  define(library, "linear", "Tensor x, " + WeightArguments::schema("weight") + "int input_format, ",
         "");
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

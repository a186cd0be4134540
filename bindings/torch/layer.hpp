// What the dense operators share once their operands are read, whatever the format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "octavo/linear.hpp"
#include "octavo/w4a8.hpp"
#include "ops/matmul.hpp"
#include "ops/target.hpp"
#include "tensor.hpp"

namespace octavo::binding {

using OutDtype = std::optional<ScalarType>;

/// The weights, the options, and the way out.
template <class Weight>
class Layer {
 public:
  Layer(Call& call, const Tensor& input, const Weight& weight, std::int64_t channels,
        const std::optional<Tensor>& bias, bool batch_invariant, std::int64_t max_sms,
        bool constant_weights = false)
      : call_(call),
        weight_(weight),
        options_{.batch_invariant = batch_invariant, .max_sms = narrowed(max_sms)},
        out_shape_(with_last_axis(input.sizes(), channels)) {
    // The promise does not cover a copy that this call has just queued.
    options_.constant_weights = constant_weights && !call.has_copies();
    if (bias) {
      check_sizes({"bias"}, *bias, {channels});
      options_.bias = call.floats({"bias"}, *bias);
    }
  }

  /// `result` is the tensor to fill, or the type of a new one.
  auto multiply(const auto& a, const auto& result) const {
    return deliver(result, ScalarType::BFloat16,
                   [&](const Matrix& out) { matmul(a, weight_, out, options_, call_.context()); });
  }

  auto apply(const ConstMatrix& x, ScalarType type, const auto& result) const {
    const auto workspace = call_.workspace(linear_workspace_bytes(x, weight_));
    return deliver(result, type, [&](const Matrix& out) {
      linear(x, weight_, out, workspace, options_, call_.context());
    });
  }

  /// One line for the chosen plan, then one for every plan that `run_plan` can force.
  std::string list_plans(const auto& a, OutDtype type) const {
    std::string lines;
    deliver(type, ScalarType::BFloat16, [&](const Matrix& out) {
      lines = explain_matmul(a, weight_, out, options_, call_.context());
      const auto problem = ops::check_matmul(a, weight_, out, options_);
      for (const auto& plan : plan::all_plans(problem, ops::target_of(call_.context()))) {
        lines += '\n' + describe(plan);
      }
    });
    return lines;
  }

  void run_plan(const auto& a, const Tensor& result, std::int64_t index) const {
    call_.update({"out"}, result, out_shape_, [&](const Matrix& out) {
      const Context& context = call_.context();
      const auto problem = ops::check_matmul(a, weight_, out, options_);
      ops::run_plan(problem, plan::all_plans(problem, ops::target_of(context)).at(index), context);
    });
  }

 private:
  Tensor deliver(OutDtype wanted, ScalarType usual, const auto& compute) const {
    return call_.fill_new(out_shape_, wanted.value_or(usual), compute);
  }

  void deliver(const Tensor& out, ScalarType /*usual*/, const auto& compute) const {
    call_.update({"out"}, out, out_shape_, compute);
  }

  Call& call_;
  Weight weight_;
  MatmulOptions options_;
  Shape out_shape_;
};

/// The ways to finish a matmul operator.
struct Multiply {
  static auto finish(const auto& layer, const auto&... rest) { return layer.multiply(rest...); }
};

struct ListPlans {
  static auto finish(const auto& layer, const auto&... rest) { return layer.list_plans(rest...); }
};

struct RunPlan {
  static void finish(const auto& layer, const auto&... rest) { layer.run_plan(rest...); }
};

/// PyTorch takes a fraction of a microsecond to parse each argument, and a whole one for a dtype.
/// So the options come last, where most calls leave them out, and the usual dtype is None.
inline void define_layer(torch::stable::detail::StableLibrary& library, const std::string& prefix,
                         const std::string& activations, const std::string& weight) {
  const std::string options = "Tensor? bias=None, bool batch_invariant=False, int max_sms=0";
  const std::string returning = weight + "ScalarType? out_dtype, " + options;
  const std::string filling = weight + "Tensor(a!) out, " + options;
  const std::string promise = ", bool constant_weights=False";
  library.def((prefix + "matmul(" + activations + returning + promise + ") -> Tensor").c_str());
  library.def((prefix + "matmul_out(" + activations + filling + promise + ") -> ()").c_str());
  library.def((prefix + "list_plans(" + activations + returning + promise + ") -> str").c_str());
  library.def(
      (prefix + "run_plan(" + activations + filling + promise + ", int index=0) -> ()").c_str());
  library.def((prefix + "linear(Tensor x, " + returning + ") -> Tensor").c_str());
  library.def((prefix + "linear_out(Tensor x, " + filling + ") -> ()").c_str());
}

}  // namespace octavo::binding

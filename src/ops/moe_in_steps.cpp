#include "ops/moe_in_steps.hpp"

#include <algorithm>
#include <cstdint>

#include "ops/matmul.hpp"
#include "ops/steps.hpp"
#include "plan/carver.hpp"
#include "plan/moe_steps.hpp"

namespace octavo::ops {
namespace {

/// One of the two grouped matmuls.
class Product {
 public:
  Product(const MoeProblem& layer, const Projection& projection, Carver& carver)
      : inputs_(carver.inputs(projection.inputs, layer.rows(), projection.weights.cols,
                              projection.weights.block.cols)),
        problem_{.a = {inputs_},
                 .b = projection.weights,
                 .out = {nullptr, layer.product_type(), layer.rows(), projection.weights.rows},
                 .bias = {},
                 .batch_invariant = layer.batch_invariant,
                 .max_sms = layer.max_sms} {
    if (projection.inputs != DType::int8) return;
    // The steps write no INT8, so they leave floats for a quantiser.
    integers_ = {inputs_.codes, inputs_.scales};
    if (projection.weights.zeros.data != nullptr) {
      problem_.a.sums = integers_.sums = carver.packed_floats(layer.rows(), 1);
    }
    inputs_ = {carver.matrix(layer.product_type(), layer.rows(), projection.weights.cols),
               {},
               inputs_.block};
  }

  void place_results(Carver& carver) {
    problem_.out = carver.matrix(problem_.out.dtype, problem_.m(), problem_.n());
  }

  /// For the step before it to write.
  const Quantized& inputs() const { return inputs_; }
  const Matrix& results() const { return problem_.out; }
  plan::Plan plan(const Target& target) const { return plan::best_plan(problem_, target); }

  void run(const SortedChoices& choices, const Target& target, const Context& context,
           std::byte* workspace) const {
    if (!is_empty(integers_.codes)) {
      run_step(Int8Step<ConstMatrix>{inputs_.codes, integers_, Int8Options{}.floor}, target,
               context);
    }
    Problem problem = problem_;
    problem.groups = Groups::offsets({choices.offsets, DType::int32, 1, choices.experts + 1});
    run_plan(problem, plan(target), context, workspace);
  }

 private:
  Quantized inputs_;
  Int8Rows integers_{};
  Problem problem_;
};

/// What the steps pass to each other.
struct Intermediates {
  SortedChoices choices;
  Product gate_up;
  Product down;
};

Intermediates place(const MoeProblem& layer, Carver& carver) {
  const SortedChoices choices{layer.choices, carver.array<std::int32_t>(layer.rows()),
                              carver.array<std::int32_t>(layer.choices.experts + 1)};
  Product down(layer, layer.down, carver);
  // The last results take the place of what only the first matmul needed.
  Carver reuser = carver;
  down.place_results(reuser);
  Product gate_up(layer, layer.gate_up, carver);
  gate_up.place_results(carver);
  if (reuser.used() > carver.used()) carver = reuser;
  return {choices, gate_up, down};
}

}  // namespace

std::size_t MoeInSteps::workspace_bytes() const {
  Carver carver(nullptr);
  const auto [choices, gate_up, down] = place(problem_, carver);
  return carver.used() +
         std::max(gate_up.plan(target_).workspace_bytes(), down.plan(target_).workspace_bytes());
}

void MoeInSteps::run(std::byte* workspace, const Context& context) const {
  Carver carver(workspace);
  const auto [choices, gate_up, down] = place(problem_, carver);
  std::byte* const rest = workspace + carver.used();
  if (choices.count() > 0) {
    run_step(DispatchStep{problem_.x, choices, gate_up.inputs()}, target_, context);
  }
  if (!is_empty(gate_up.results())) {
    gate_up.run(choices, target_, context, rest);
    run_step(
        GateStep{gate_up.results(), problem_.gate_up.bias, choices, problem_.gate, down.inputs()},
        target_, context);
  }
  down.run(choices, target_, context, rest);
  const int terms = problem_.combines ? choices.top_k() : 1;
  run_step(CombineStep{down.results(), problem_.down.bias, choices, terms, problem_.out}, target_,
           context);
}

float MoeInSteps::microseconds(const Projection& projection) const {
  Carver carver(nullptr);
  return Product(problem_, projection, carver).plan(target_).microseconds();
}

}  // namespace octavo::ops

#include "ops/moe_checks.hpp"

#include <cmath>
#include <optional>
#include <string_view>

#include "ops/matmul.hpp"
#include "ops/steps.hpp"

namespace octavo::ops {
namespace {

void check_finite(const Name& name, float value) {
  if (!std::isfinite(value)) refuse(name, "expected a finite value, got ", value);
}

void check_cap(const Name& name, float cap) {
  check_finite(name, cap);
  if (cap < 0) refuse(name, "expected a positive value, or 0 for none, got ", cap);
}

GateFunction check_gate(const Gate& gate, std::optional<float> limit) {
  if (gate.function > Gate::Function::relu2) {
    refuse({"gate", "function"}, "expected silu, gelu_tanh or relu2, got ",
           static_cast<int>(gate.function));
  }
  if (gate.layout > Gate::Layout::ungated) {
    refuse({"gate", "layout"}, "expected halves, interleaved or ungated, got ",
           static_cast<int>(gate.layout));
  }
  check_finite({"gate", "alpha"}, gate.alpha);
  check_finite({"gate", "up_offset"}, gate.up_offset);
  check_cap({"gate", "gate_cap"}, gate.gate_cap);
  check_cap({"gate", "up_cap"}, gate.up_cap);
  return {gate, check_limit(limit)};
}

ConstQuantized check_inputs(const ConstMatrix& x, const Weights& gate_up) {
  check_floats({"x"}, x);
  check_depth("gate_up", gate_up, x.cols);
  return {x, {}, {1, gate_up.block.cols}};
}

ConstQuantized check_inputs(const ConstQuantized& given, const Weights& gate_up) {
  const ConstQuantized x = check_quantized("x", given);
  check_depth("gate_up", gate_up, x.codes.cols);
  if (const auto& description = format::description_of(gate_up.format);
      description.byte_tokens != DType::fp8) {
    refuse({"x"}, "expected unquantised values for ", description.name, " experts, got codes");
  }
  if (x.block.rows != 1 || x.block.cols != gate_up.block.cols) {
    refuse({"x", "block"}, "expected [1, ", gate_up.block.cols, "] to suit gate_up, got [",
           x.block.rows, ", ", x.block.cols, "]");
  }
  return x;
}

void check_stacks_agree(const Weights& gate_up, const Weights& down, const GateFunction& gate) {
  const int parts = gate.has_up() ? 2 : 1;
  if (gate_up.rows % parts != 0) {
    refuse({"gate_up"}, "expected an even number of rows, got ", gate_up.rows);
  }
  check_shape({"down"}, {nullptr, DType::int8, down.rows, down.cols}, gate_up.cols,
              gate_up.rows / parts);
  if (down.experts != gate_up.experts) {
    refuse({"down"}, "expected ", gate_up.experts, " experts like gate_up, got ", down.experts);
  }
}

ConstMatrix check_bias(const Name& name, const std::optional<ConstMatrix>& bias,
                       const Weights& weights) {
  if (!bias) return {};
  check_floats(name, *bias);
  check_shape(name, *bias, weights.experts, weights.rows);
  return *bias;
}

ConstMatrix check_expert_map(const MoeOptions& options) {
  if (options.first_expert < 0) {
    refuse({"first_expert"}, "expected 0 or more, got ", options.first_expert);
  }
  if (!options.expert_map) return {};
  const ConstMatrix& map = *options.expert_map;
  check_indices({"expert_map"}, map);
  if (map.rows != 1 || map.cols == 0) {
    refuse({"expert_map"}, "expected one row that is not empty, got shape [", map.rows, ", ",
           map.cols, "]");
  }
  if (options.first_expert != 0) {
    refuse({"first_expert"}, "expected 0 beside an expert_map, got ", options.first_expert);
  }
  return map;
}

Choices check_choices(const Routing& routing, std::int64_t tokens, std::int64_t experts,
                      const MoeOptions& options) {
  const std::int64_t top_k = routing.ids.cols;
  check_indices({"expert_ids"}, routing.ids);
  check_shape({"expert_ids"}, routing.ids, tokens, top_k);
  if (top_k > plan::kMaxExperts) {
    refuse({"expert_ids"}, "expected at most ", plan::kMaxExperts, " choices, got ", top_k);
  }
  check_floats({"expert_weights"}, routing.weights);
  check_shape({"expert_weights"}, routing.weights, tokens, top_k);
  check_finite({"scale"}, options.scale);
  return {.ids = routing.ids,
          .weights = routing.weights,
          .expert_map = check_expert_map(options),
          .first_expert = options.first_expert,
          .experts = static_cast<int>(experts),
          .weighs_inputs = options.weights_on_input,
          .scale = options.scale};
}

bool is_same_view(const ConstMatrix& first, const ConstMatrix& second) {
  return first.data == second.data && first.dtype == second.dtype && first.rows == second.rows &&
         (first.rows == 1 || first.row_stride == second.row_stride) &&
         (first.cols == 1 || first.col_stride == second.col_stride);
}

/// `x` stands for the layer's values or codes, and is empty where they may be overwritten.
void check_apart(const NamedMatrix& written, const MoeProblem& layer, const ConstMatrix& x) {
  check_writable(written.name, written.matrix,
                 {{{"x"}, x},
                  {{"x", "scales"}, layer.x.scales},
                  {{"expert_ids"}, layer.choices.ids},
                  {{"expert_weights"}, layer.choices.weights},
                  {{"expert_map"}, layer.choices.expert_map},
                  {{"gate_up_bias"}, layer.gate_up.bias},
                  {{"down_bias"}, layer.down.bias}});
  ops::check_apart(written, "gate_up", layer.gate_up.weights);
  ops::check_apart(written, "down", layer.down.weights);
}

}  // namespace

MoeProblem check_moe(const MoeInputs& x, const Routing& routing, const Weight& gate_up,
                     const Weight& down, const MoeOptions& options) {
  const GateFunction gate = check_gate(options.gate, options.limit);
  const Weights first = check_stack("gate_up", gate_up);
  const Weights second = check_stack("down", down);
  const ConstQuantized tokens =
      std::visit([&](const auto& each) { return check_inputs(each, first); }, x);
  check_stacks_agree(first, second, gate);
  check_max_sms(options.matmul.max_sms);
  return {.x = tokens,
          .choices = check_choices(routing, tokens.codes.rows, first.experts, options),
          .gate_up = {first, check_bias({"gate_up_bias"}, options.gate_up_bias, first)},
          .down = {second, check_bias({"down_bias"}, options.down_bias, second)},
          .gate = gate,
          .out = {},
          .combines = options.combine,
          .batch_invariant = options.matmul.batch_invariant,
          .max_sms = options.matmul.max_sms};
}

void check_written(const MoeProblem& layer, const Matrix& out, std::span<std::byte> workspace,
                   std::size_t bytes) {
  const ConstMatrix& x = layer.x.codes;
  check_floats({"out"}, out);
  check_shape({"out"}, out, x.rows * (layer.combines ? 1 : layer.top_k()), x.cols);
  check_apart({{"out"}, out}, layer, is_same_view(out, x) ? ConstMatrix{} : x);
  check_workspace(workspace, bytes, {{{"out"}, out}});
  check_apart(as_named(workspace.first(bytes)), layer, x);
}

}  // namespace octavo::ops

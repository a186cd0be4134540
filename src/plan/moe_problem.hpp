// A mixture-of-experts layer, as the planner and the back ends are told of it.
#pragma once

#include <cstdint>

#include "format/table.hpp"
#include "numeric/gate.hpp"
#include "numeric/host_device.hpp"
#include "numeric/view.hpp"
#include "octavo/matrix.hpp"

namespace octavo {

/// The experts that each token chose, and what each choice counts for.
struct Choices {
  ConstMatrix ids;
  ConstMatrix weights;
  ConstMatrix expert_map{};  ///< One row, from ids to local experts. Null data where there is none.
  std::int64_t first_expert = 0;
  int experts = 0;
  bool weighs_inputs = false;  ///< The weights multiply the tokens, and not the results.
  float scale = 1;             ///< Of every result.

  /// -1 if the choice is not local, whatever the device's memory holds.
  OCTAVO_HOST_DEVICE int expert_of(std::int64_t token, std::int64_t choice) const {
    return local_expert(load_index(ids, token, choice));
  }

  OCTAVO_HOST_DEVICE int local_expert(std::int64_t id) const {
    if (expert_map.data != nullptr) {
      id = id >= 0 && id < expert_map.cols ? load_index(expert_map, 0, id) : -1;
    }
    return id >= first_expert && id - first_expert < experts ? static_cast<int>(id - first_expert)
                                                             : -1;
  }

  /// What multiplies a choice's first product, before its bias, and its second, after its bias.
  OCTAVO_HOST_DEVICE float input_factor(float weight) const { return weighs_inputs ? weight : 1; }
  OCTAVO_HOST_DEVICE float output_factor(float weight) const {
    return weighs_inputs ? scale : weight * scale;
  }
};

/// One of an expert's two products.
struct Projection {
  Weights weights;
  ConstMatrix bias{};          ///< `[experts, rows]`. Null data where there is none.
  DType inputs = DType::bf16;  ///< The type in which they are multiplied.

  format::Operands operands() const { return {weights.format, inputs}; }
};

/// Validated, and not empty.
struct MoeProblem {
  /// Floats with no scales, or FP8 codes in blocks that are one row high and as wide as
  /// `gate_up`'s.
  ConstQuantized x;
  Choices choices;
  Projection gate_up;
  Projection down;
  GateFunction gate;
  /// A row for each token, or unless the layer `combines`, for each choice. It may be `x` itself.
  Matrix out;
  bool combines = true;
  /// The caller was promised FP8 inputs, in the weights' blocks. Otherwise they are only permitted.
  bool must_quantize = false;
  bool batch_invariant = false;
  int max_sms = 0;

  OCTAVO_HOST_DEVICE int tokens() const { return static_cast<int>(x.codes.rows); }
  OCTAVO_HOST_DEVICE int top_k() const { return static_cast<int>(choices.ids.cols); }
  OCTAVO_HOST_DEVICE int rows() const { return tokens() * top_k(); }
  OCTAVO_HOST_DEVICE int hidden() const { return static_cast<int>(down.weights.rows); }
  OCTAVO_HOST_DEVICE int width() const { return static_cast<int>(down.weights.cols); }

  /// In which products wait to be summed. fp16 has too little range for that, and bf16 too few bits
  /// for an fp16 result.
  DType product_type() const {
    return x.codes.dtype == DType::fp16 || x.codes.dtype == DType::fp32 ? DType::fp32 : DType::bf16;
  }
};

}  // namespace octavo

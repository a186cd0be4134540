// The steps around an MoE layer's two grouped matmuls. Their `out` may hold floats in place of
// codes.
#pragma once

#include <cstdint>

#include "numeric/host_device.hpp"
#include "plan/moe_problem.hpp"

namespace octavo {

/// The choices, and the row of the grouped matmuls that each one takes. A choice's `index` counts
/// through each token's choices in turn.
struct SortedChoices : Choices {
  std::int32_t* rows = nullptr;     ///< For each index; -1 if the choice is not local.
  std::int32_t* offsets = nullptr;  ///< `experts + 1` of them.

  OCTAVO_HOST_DEVICE int top_k() const { return static_cast<int>(ids.cols); }
  OCTAVO_HOST_DEVICE int count() const { return static_cast<int>(ids.rows * ids.cols); }

  /// Fills in `rows` and `offsets`, where the host can reach them.
  void sort_on_host() const;
};

/// Sorts the choices, and puts each token in its rows. Codes are copied as they are.
struct DispatchStep {
  ConstQuantized x;
  SortedChoices choices;
  Quantized out;
};

/// Finishes the first products, and passes them through the gate.
struct GateStep {
  ConstMatrix products;
  ConstMatrix bias;  ///< Null data where there is none.
  SortedChoices choices;
  GateFunction gate;
  Quantized out;
};

/// Finishes the second products, and adds them up in the order of the choices.
struct CombineStep {
  ConstMatrix products;  ///< bf16 or fp32.
  ConstMatrix bias;      ///< Null data where there is none.
  SortedChoices choices;
  int terms = 0;  ///< The choices in a row of `out`: all of a token's, or one.
  Matrix out;
};

}  // namespace octavo

// Weights of any format, as the operators take them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "octavo/weight.hpp"
#include "tensor.hpp"

namespace octavo::binding {

struct WeightArguments {
  const Tensor& codes;
  const Tensor& scales;
  const OptionalTensor& group_scales;
  const OptionalTensor& zeros;  ///< The groups' if there are group scales, or else the channels'.
  std::int64_t format;          ///< An index into the table of formats, and see four_bit.hpp.
  std::int64_t rows;
  std::int64_t cols;
  Block block;

  /// These, in order, with the block as two.
  static std::string schema(const std::string& name);

  Weight matrix(Call& call, std::string_view name) const;
  Weight stack(Call& call, std::string_view name) const;
};

/// How Python passes `input_format`: as its own value, or as one of these when it is left out.
inline constexpr std::int64_t kChooseInputs = -1;
inline constexpr std::int64_t kQuantizeInputs = -2;

inline std::optional<InputFormat> input_format_of(std::int64_t argument) {
  if (argument < 0) return std::nullopt;
  return static_cast<InputFormat>(std::min<std::int64_t>(argument, UINT8_MAX));
}

}  // namespace octavo::binding

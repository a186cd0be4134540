// Every weight format, and what follows from pairing one with a type of token.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <tuple>

#include "format/description.hpp"
#include "format/e2m1.hpp"
#include "format/fp8.hpp"
#include "format/int8.hpp"
#include "format/qserve.hpp"
#include "format/uint4.hpp"
#include "numeric/host_device.hpp"
#include "numeric/view.hpp"

namespace octavo {

enum class detail::Format : std::uint8_t { fp8, int8, qserve, uint4, e2m1 };

namespace format {

/// In the order of `Format`.
using Table = std::tuple<Fp8Codes, Int8Codes, QServeCodes, Uint4Codes, E2m1Codes>;
inline constexpr std::size_t kCount = std::tuple_size_v<Table>;

template <Format kFormat>
using Codes = std::tuple_element_t<static_cast<std::size_t>(kFormat), Table>;

inline constexpr auto kDescriptions =
    std::apply([](auto... codes) { return std::array{codes.kDescription...}; }, Table{});

constexpr const Description& description_of(Format format) {
  return kDescriptions.at(static_cast<std::size_t>(format));
}

inline bool has_records(const Weights& weights) {
  return description_of(weights.format).has_records;
}

/// A code's value, before the scales of `Weights`. This is the slow way, which serves every format.
template <std::size_t kIndex = 0>
OCTAVO_HOST_DEVICE float value_of(const Weights& weights, std::int64_t n, std::int64_t k) {
  if constexpr (kIndex + 1 < kCount) {
    if (static_cast<std::size_t>(weights.format) != kIndex) {
      return value_of<kIndex + 1>(weights, n, k);
    }
  }
  return std::tuple_element_t<kIndex, Table>::value(weights, n, k);
}

/// What a kernel multiplies.
struct Operands {
  Format weights{};
  DType tokens = DType::fp8;

  bool operator==(const Operands&) const = default;

  constexpr const Description& description() const { return description_of(weights); }
  constexpr int token_bytes() const { return size_of(tokens); }
  constexpr bool has_quantized_tokens() const { return token_bytes() == 1; }
  /// Integer sums are exact, so no order of adding them changes a bit.
  constexpr bool has_exact_sums() const { return tokens == DType::int8; }

  /// The instructions for eight weights. With none, tensor cores read the codes as they are.
  constexpr int decode_slots() const {
    return has_quantized_tokens() ? description().slots_to_bytes : description().slots_to_halves;
  }
  constexpr bool decodes() const { return decode_slots() > 0; }
  constexpr int weight_bytes(int count) const { return count * description().code_bits / 8; }
};

inline std::string describe(const Operands& operands) {
  return std::string("weights=") + operands.description().name +
         " inputs=" + name_of(operands.tokens);
}

}  // namespace format
}  // namespace octavo

// The types that dot products multiply. Each says how decoded codes become its `operands`: vectors
// that each have the next few values of every lane.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "cpu/decoders/decoder.hpp"
#include "cpu/loops/vectors.hpp"

namespace octavo::cpu {

template <class Isa>
struct Bf16Operands {
  using Value = std::uint16_t;
  using Sums = Isa::Floats;
  static constexpr int kTokens = Isa::kFloatTokens;

  template <class Decoder>
  static auto operands(Isa::Bytes codes) {
    const auto [low, high] = Decoder::template decode<Isa>(codes);
    return interleave(low, high);
  }

  static Sums add_products(Sums sums, Isa::Bytes weights, Isa::Bytes tokens) {
    return Isa::add_bf16_products(sums, weights, tokens);
  }
};

template <class Isa>
struct Fp32Operands {
  using Value = float;
  using Sums = Isa::Floats;
  static constexpr int kTokens = Isa::kFloatTokens;

  template <class Decoder>
  static FloatQuarters<Sums> operands(Isa::Bytes codes) {
    return widened(Decoder::template decode<Isa>(codes));
  }

  static Sums add_products(Sums sums, Isa::Bytes weights, Isa::Bytes tokens) {
    return Isa::add_products(sums, Sums(weights), Sums(tokens));
  }

 private:
  static FloatQuarters<Sums> widened(const FloatQuarters<Sums>& values) { return values; }

  static FloatQuarters<Sums> widened(const Bf16Bytes<typename Isa::Bytes>& values) {
    using Shorts = Vector<std::uint16_t, sizeof(Sums)>;
    const auto [first, second] = interleave(values.low, values.high);
    const auto [a, b] = interleave(Shorts{}, Shorts(first));
    const auto [c, d] = interleave(Shorts{}, Shorts(second));
    return {Sums(a), Sums(b), Sums(c), Sums(d)};
  }
};

/// As bytes where the instruction set sums their products exactly, and otherwise as int16.
template <class Isa>
struct IntOperands {
  using Value = Isa::IntOperand;
  using Sums = Isa::Ints;
  static constexpr int kTokens = Isa::kIntTokens;

  template <class Decoder>
  static auto operands(Isa::Bytes codes) {
    const auto bytes = Decoder::to_int8(codes);
    if constexpr (sizeof(Value) == 1) {
      return std::array{bytes};
    } else {
      return interleave(bytes, bytes < 0);
    }
  }

  static Sums add_products(Sums sums, Isa::Bytes weights, Isa::Bytes tokens) {
    return Isa::add_int_products(sums, weights, tokens);
  }
};

/// Products of bytes take one side as unsigned, so the weights are raised by 128. Each sum is then
/// too large by 128 times the sum of its token.
template <class Operands>
inline constexpr bool kRaisesWeights = sizeof(typename Operands::Value) == 1;

}  // namespace octavo::cpu

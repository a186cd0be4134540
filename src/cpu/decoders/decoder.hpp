// What the CPU's loops need of a format.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cpu/loops/vectors.hpp"

namespace octavo::cpu {

/// Each format specialises this, and so serves every instruction set and type of token. One whose
/// codes lie in plain rows has:
///
///     load<kCodes>(bytes)   that many neighbouring codes, with 16 in each lane
///     decode<Isa>(codes)    their values, as `Bf16Bytes` or `FloatQuarters`
///     to_int8(codes)        their values as bytes, if INT8 tokens multiply the format
///
/// Values stay in their lanes, and in order. bf16 must hold each one exactly, and an instruction
/// set that multiplies bf16 must be given `Bf16Bytes`. All of those have tables of 128 bytes.
///
/// One whose codes lie in records has:
///
///     operand<Isa, Operands>(codes, zeros, part)   the values of some bytes' low nibbles
///     kUnit                                        the power of two that those values count
///
/// A word's four bytes make four fp32 operands, or two of bf16, which pair bytes `part` and
/// `part + 2`.
template <class Codes>
struct Decoder;

/// The two bytes of each value, both in its code's place.
template <class Bytes>
struct Bf16Bytes {
  Bytes low;
  Bytes high;
};

/// Each vector has the next four values of every lane.
template <class Floats>
using FloatQuarters = std::array<Floats, 4>;

struct ByteCodes {
  template <int kCodes>
  [[gnu::always_inline]] static Vector<std::int8_t, kCodes> load(const void* bytes) {
    return load_as<Vector<std::int8_t, kCodes>>(bytes);
  }
};

/// One byte of a value as bf16.
constexpr std::uint8_t bf16_byte(float value, int byte) {
  return std::bit_cast<std::uint32_t>(value) >> (16 + 8 * byte) & 0xFF;
}

/// Entry `i` is `entry(i)`.
template <std::size_t kSize>
consteval auto tabulate(auto entry) {
  std::array<decltype(entry(0)), kSize> table{};
  for (std::size_t i = 0; i < kSize; ++i) table[i] = entry(static_cast<int>(i));
  return table;
}

consteval auto bf16_bytes(const std::array<float, 128>& values, int byte) {
  return tabulate<128>([&](int i) { return bf16_byte(values[i], byte); });
}

/// The bf16 value that `kValues` has for each code's low seven bits.
template <class Isa, const std::array<float, 128>& kValues, class Bytes>
[[gnu::always_inline]] inline Bf16Bytes<Bytes> look_up_bf16(Bytes codes) {
  // NOLINTBEGIN(readability-redundant-parentheses): it sees some where kValues is substituted.
  static constexpr auto kLow = bf16_bytes(kValues, 0);
  static constexpr auto kHigh = bf16_bytes(kValues, 1);
  // NOLINTEND(readability-redundant-parentheses)
  return {Isa::look_up(kLow, codes), Isa::look_up(kHigh, codes)};
}

/// An operand with `kValue` of the low five bits of each byte in this part.
template <class Isa, class Operands, auto kValue, class Bytes>
[[gnu::always_inline]] inline Bytes look_up_part(Bytes bytes, int part) {
  using Bits =
      std::conditional_t<sizeof(typename Operands::Value) == 2, std::uint16_t, std::uint32_t>;
  static constexpr auto kTable = tabulate<32>([](int i) -> Bits {
    return std::bit_cast<std::uint32_t>(static_cast<float>(kValue(i))) >> (32 - 8 * sizeof(Bits));
  });
  return Isa::look_up_wide(kTable, Bytes(typename Isa::Ints(bytes) >> 8 * part));
}

constexpr int small_integer(int five_bits) { return five_bits < 16 ? five_bits : five_bits - 32; }

/// The same for bytes from -16 to 15, with or without tables.
template <class Isa, class Operands, class Bytes>
[[gnu::always_inline]] inline Bytes from_small_integers(Bytes bytes, int part) {
  if constexpr (Isa::kHasWideTables) {
    return look_up_part<Isa, Operands, small_integer>(bytes, part);
  } else {
    const auto words = typename Isa::Ints(bytes) << 8 * (3 - part) >> 24;
    return Bytes(__builtin_convertvector(words, typename Isa::Floats));
  }
}

}  // namespace octavo::cpu

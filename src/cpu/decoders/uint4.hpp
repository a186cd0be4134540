// INT4 codes. Zeros are taken from the codes, as taking them from the sums would leave a weight of
// zero with a rounding error.
#pragma once

#include "cpu/decoders/decoder.hpp"
#include "format/uint4.hpp"

namespace octavo::cpu {

template <>
struct Decoder<format::Uint4Codes> {
  static constexpr float kUnit = 1;

  template <class Isa, class Operands>
  static auto operand(Isa::Bytes codes, Isa::Bytes zeros, int part) {
    return from_small_integers<Isa, Operands>((codes & 0xF) - zeros, part);
  }
};

}  // namespace octavo::cpu

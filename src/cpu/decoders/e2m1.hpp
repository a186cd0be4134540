// E2M1 codes, whose values are whole numbers of halves.
#pragma once

#include <cstdint>

#include "cpu/decoders/decoder.hpp"
#include "format/e2m1.hpp"

namespace octavo::cpu {

template <>
struct Decoder<format::E2m1Codes> {
  static constexpr float kUnit = 0.5F;

  template <class Isa, class Operands>
  static auto operand(Isa::Bytes codes, Isa::Bytes /*zeros*/, int part) {
    if constexpr (Isa::kHasWideTables) {
      return look_up_part<Isa, Operands, halves_in>(codes, part);
    } else if constexpr (Isa::kTableBytes > 0) {
      static constexpr auto kHalves =
          tabulate<Isa::kTableBytes>([](int code) -> std::uint8_t { return halves_in(code); });
      return from_small_integers<Isa, Operands>(Isa::look_up(kHalves, codes & 0xF), part);
    } else {
      // The sizes rise by 1 as far as 4, and then by 2, 2 and 4.
      const auto size = codes & 7;
      const auto halves = size + ((size - 4) & (size > 4)) + (2 & (size == 7));
      return from_small_integers<Isa, Operands>((codes & 8) != 0 ? -halves : halves, part);
    }
  }

 private:
  static constexpr int halves_in(int code) {
    return static_cast<int>(e2m1::value_of(code & 0xF) / kUnit);
  }
};

}  // namespace octavo::cpu

// What decoders need of the instruction sets that multiply bf16.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstdint>

#include "cpu/loops/vectors.hpp"

namespace octavo::cpu {

struct Vbmi {
  using Bytes = Vector<std::int8_t, 64>;

  /// The top bit of an index is ignored.
  static constexpr int kTableBytes = 128;
  [[gnu::always_inline]] static Bytes look_up(const std::array<std::uint8_t, kTableBytes>& table,
                                              Bytes indices) {
    return Bytes(_mm512_permutex2var_epi8(load_as<__m512i>(table.data()), __m512i(indices),
                                          load_as<__m512i>(&table[sizeof(Bytes)])));
  }
};

}  // namespace octavo::cpu

// What shared code may know of a weight format. It asks these questions, and never for the name.
#pragma once

#include <cstdint>

#include "octavo/weight.hpp"

namespace octavo {

using detail::Format;
using detail::Weights;

namespace format {

struct Description {
  const char* name;  ///< For people.
  DType stored;      ///< The type of the matrix of codes.
  int code_bits;
  DType byte_tokens;  ///< The 8-bit type that holds every code's value, and so can multiply it.
  /// The channels whose codes are interleaved. With 1 they lie in plain rows, of any strides.
  int pack_rows = 1;
  /// Whether codes and their groups' scales lie together, as records.hpp says.
  bool has_records = false;
  /// The integer scales and zeros that a channel has for every 128 values of K, in bytes.
  int group_bytes = 0;
  bool has_zeros = false;  ///< Whether it allows a float zero for each channel.
  /// The issue slots that decoding eight codes takes, into 8-bit operands and into 16-bit ones.
  int slots_to_bytes = 0;
  int slots_to_halves = 0;
  int slots_to_scale = 0;  ///< What scales that change along K add to the latter.

  constexpr bool is_packed() const { return pack_rows > 1; }
};

/// Two neighbouring 8-bit codes, with the first in the low byte. The high half means nothing. In a
/// 16-bit type, a GPU would spend an instruction on clearing it.
using CodePair = std::uint32_t;

/// Their values.
struct ValuePair {
  float first;
  float second;
};

}  // namespace format
}  // namespace octavo

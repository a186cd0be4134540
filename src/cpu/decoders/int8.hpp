// INT8 codes.
#pragma once

#include "cpu/decoders/decoder.hpp"
#include "cpu/loops/vectors.hpp"
#include "format/int8.hpp"

namespace octavo::cpu {

template <>
struct Decoder<format::Int8Codes> : ByteCodes {
  template <class Isa>
  static auto decode(Isa::Bytes codes) {
    if constexpr (Isa::kTableBytes == 128) {
      return by_magnitude<Isa>(codes);
    } else {
      return converted<Isa>(codes);
    }
  }

  template <class Bytes>
  static Bytes to_int8(Bytes codes) {
    return codes;
  }

 private:
  /// Seven bits cannot tell 128 from 0. The table has 128, and 0 is set apart.
  static constexpr auto kMagnitudes =
      tabulate<128>([](int i) { return static_cast<float>(i == 0 ? 128 : i); });

  template <class Isa, class Bytes>
  static Bf16Bytes<Bytes> by_magnitude(Bytes codes) {
    using Unsigned = Vector<std::uint8_t, sizeof(Bytes)>;
    const auto up = Unsigned(codes);
    const Unsigned down = -up;
    const auto [low, high] = look_up_bf16<Isa, kMagnitudes>(Bytes(up < down ? up : down));
    return {low, codes == 0 ? codes : high | (codes & -128)};  // The low byte of 128 is 0 too.
  }

  /// Each code fills a word, whose top byte is then shifted down with its sign.
  template <class Isa, class Bytes>
  static FloatQuarters<typename Isa::Floats> converted(Bytes codes) {
    using Shorts = Vector<std::int16_t, sizeof(Bytes)>;
    const auto convert = [](Shorts repeated) {
      return __builtin_convertvector(typename Isa::Ints(repeated) >> 24, typename Isa::Floats);
    };
    const auto [first, second] = interleave(codes, codes);
    const auto [a, b] = interleave(Shorts(first), Shorts(first));
    const auto [c, d] = interleave(Shorts(second), Shorts(second));
    return {convert(a), convert(b), convert(c), convert(d)};
  }
};

}  // namespace octavo::cpu

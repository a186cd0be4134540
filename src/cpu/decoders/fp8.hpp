// FP8 codes. A subnormal one is a normal number once widened, which matters: bf16 products take
// subnormals for zero, and Intel's fp32 products are very slow on them.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/decoders/decoder.hpp"
#include "cpu/loops/vectors.hpp"
#include "format/fp8.hpp"

namespace octavo::cpu {

constexpr float fp8_value(int code) {
  const int magnitude = code % 128;
  if (magnitude == 127) return __builtin_nanf("");
  const int exponent = magnitude / 8;
  const int steps = exponent == 0 ? magnitude : (8 + magnitude % 8) << (exponent - 1);
  return static_cast<float>(steps) * (code < 128 ? 0x1p-9F : -0x1p-9F);
}

template <>
struct Decoder<format::Fp8Codes> : ByteCodes {
  template <class Isa>
  static auto decode(Isa::Bytes codes) {
    if constexpr (Isa::kTableBytes == 128) {
      auto values = look_up_bf16<Isa, kMagnitudes>(codes);
      values.high |= codes & -128;
      return values;
    } else if constexpr (Isa::kTableBytes == 16) {
      return by_nibbles<Isa>(codes);
    } else {
      return one_by_one<typename Isa::Floats>(codes);
    }
  }

 private:
  static constexpr auto kMagnitudes = tabulate<128>(fp8_value);

  /// What a code's bits would mean if none were subnormal or NaN.
  static constexpr float as_normal(int code) {
    const auto steps = static_cast<float>((8 + code % 8) << code % 128 / 8);
    return steps * (code < 128 ? 0x1p-10F : -0x1p-10F);
  }

  /// The bits that are then wrong, in NaN and in the magnitudes from 0.
  template <int kByte>
  static consteval auto corrections() {
    return tabulate<16>([](int i) -> std::uint8_t {
      const int code = (i + 127) % 128;
      return bf16_byte(as_normal(code), kByte) ^ bf16_byte(fp8_value(code), kByte);
    });
  }

  /// In a normal code, each nibble alone gives one byte of the value. Adding 1 brings NaN next to
  /// the subnormals, so that one small table corrects them all.
  template <class Isa, class Bytes>
  static Bf16Bytes<Bytes> by_nibbles(Bytes codes) {
    using Unsigned = Vector<std::uint8_t, sizeof(Bytes)>;
    using Shorts = Vector<std::uint16_t, sizeof(Bytes)>;
    static constexpr auto kHigh =
        tabulate<16>([](int i) { return bf16_byte(as_normal(16 * i), 1); });
    static constexpr std::array kCorrections = {corrections<0>(), corrections<1>()};
    const auto next = (Unsigned(codes) + 1) & 0x7F;
    const auto index = Bytes(next > 15 ? 15 : next);
    const auto low = Bytes(Shorts(codes) << 4 & 0xF0F0);
    const Bytes high = Isa::look_up(kHigh, Bytes(Shorts(codes) >> 4 & 0x0F0F));
    return {low ^ Isa::look_up(kCorrections[0], index),
            high ^ Isa::look_up(kCorrections[1], index)};
  }

  template <class Floats>
  static FloatQuarters<Floats> one_by_one(Vector<std::int8_t, kLaneBytes> codes) {
    static constexpr auto kValues = tabulate<256>(fp8_value);
    const auto at = [&](int i) { return kValues[static_cast<std::uint8_t>(codes[i])]; };
    const auto quarter = [&](int i) { return Floats{at(i), at(i + 1), at(i + 2), at(i + 3)}; };
    return {quarter(0), quarter(4), quarter(8), quarter(12)};
  }
};

}  // namespace octavo::cpu

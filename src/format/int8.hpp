// INT8 codes in plain rows.
#pragma once

#include <cmath>
#include <cstdint>

#include "format/description.hpp"
#include "numeric/host_device.hpp"
#include "numeric/minifloat.hpp"
#include "numeric/pairs.hpp"
#include "numeric/view.hpp"

namespace octavo::format {

struct Int8Codes {
  static constexpr Description kDescription{.name = "int8",
                                            .stored = DType::int8,
                                            .code_bits = 8,
                                            .byte_tokens = DType::int8,
                                            .slots_to_halves = 20,
                                            .slots_to_scale = 10};

  /// A GPU converts integers slowly, so each code is added to the bits of a float whose last place
  /// is 1. One FMA then scales it and takes that anchor away. The scale gives up its last two bits
  /// so that its product with the anchor is exact, and must be under 2^104 for that to be finite.
  OCTAVO_HOST_DEVICE static ValuePair decode(CodePair codes, float scale = 1) {
    constexpr float kAnchor = 0x1.8p23F;
    scale = from_bits(to_bits(scale) & ~3U);
    const auto value_of = [&](int byte) {
#ifdef __CUDA_ARCH__
      const int bits =
          __dp4a(static_cast<int>(codes), 1 << 8 * byte, static_cast<int>(to_bits(kAnchor)));
#else
      const std::uint32_t bits = to_bits(kAnchor) + static_cast<std::int8_t>(codes >> 8 * byte);
#endif
      return fmaf(from_bits(bits), scale, -kAnchor * scale);
    };
    return {value_of(0), value_of(1)};
  }

  /// Both values in a 16-bit type, which holds them exactly. Again each code goes into an anchor.
  /// Logic instructions are the scarce ones, so either way takes only two. The anchor is the first
  /// operand of `permute`, or ptxas makes the selector afresh for each pair.
  template <DType kType>
  OCTAVO_HOST_DEVICE static std::uint32_t widen(CodePair codes) {
    if constexpr (kType == DType::fp16) {
      // 1024 + (code + 128), less 1152.
      return Pairs<kType>::subtract(permute(0x64, codes, 0x0504) ^ 0x0080'0080, 0x6480'6480);
    } else {
      // bf16 has room for seven bits: 128 + those, less 128 or, with the sign bit, 256. Twice the
      // anchor's bits go above each code, so that an integer subtraction leaves the second term.
      const std::uint32_t spread = permute(0x86, codes, 0x0504);
      const std::uint32_t anchored = masked_or(spread, 0x007F'007F, 0x4300'4300);
      return Pairs<kType>::subtract(anchored, spread - anchored);
    }
  }

  OCTAVO_HOST_DEVICE static float value(const Weights& weights, std::int64_t n, std::int64_t k) {
    return decode(*element<std::uint8_t>(weights.codes, n, k)).first;
  }
};

}  // namespace octavo::format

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
                                            .slots_to_halves = 24,
                                            .slots_to_scale = 6};

  /// The first code is in the low byte.
  ///
  /// A GPU converts integers slowly, so each code is added to the bits of a float whose last place
  /// is 1. One FMA then scales it and takes that anchor away. The scale gives up its last two bits
  /// so that its product with the anchor is exact, and must be under 2^104 for that to be finite.
  OCTAVO_HOST_DEVICE static ValuePair decode(std::uint16_t codes, float scale = 1) {
    constexpr float kAnchor = 0x1.8p23F;
    scale = from_bits(to_bits(scale) & ~3U);
    const auto value_of = [&](int byte) {
#ifdef __CUDA_ARCH__
      const int bits = __dp4a(int{codes}, 1 << 8 * byte, static_cast<int>(to_bits(kAnchor)));
#else
      const std::uint32_t bits = to_bits(kAnchor) + static_cast<std::int8_t>(codes >> 8 * byte);
#endif
      return fmaf(from_bits(bits), scale, -kAnchor * scale);
    };
    return {value_of(0), value_of(1)};
  }

  /// Both values in a 16-bit type, which holds them exactly. Here a code's low seven bits go into
  /// the anchor, and its sign bit, which is worth 128 in either type, into what is taken away.
  template <DType kType>
  OCTAVO_HOST_DEVICE static std::uint32_t widen(std::uint16_t codes) {
    constexpr std::uint32_t kAnchorsHighByte = kType == DType::bf16 ? 0x43 : 0x64;  // 128, 1024.
    const std::uint32_t anchored = permute(codes, kAnchorsHighByte, 0x4140);
    return Pairs<kType>::subtract(anchored & 0xFF7F'FF7F, anchored & 0xFF80'FF80);
  }

  OCTAVO_HOST_DEVICE static float value(const Weights& weights, std::int64_t n, std::int64_t k) {
    return decode(*element<std::uint8_t>(weights.codes, n, k)).first;
  }
};

}  // namespace octavo::format

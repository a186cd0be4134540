// INT8 codes in plain rows.
#pragma once

#include <cstdint>

#include "format/description.hpp"
#include "numeric/host_device.hpp"
#include "numeric/minifloat.hpp"
#include "numeric/view.hpp"

namespace octavo::format {

struct Int8Codes {
  static constexpr Description kDescription{.name = "int8",
                                            .stored = DType::int8,
                                            .code_bits = 8,
                                            .byte_tokens = DType::int8,
                                            .slots_to_halves = 32};

  /// The first code is in the low byte. A GPU converts integers slowly, so each code is added to
  /// the bits of a float whose last place is 1, and that float is then taken away.
  OCTAVO_HOST_DEVICE static ValuePair decode(std::uint16_t codes) {
    constexpr float kAnchor = 0x1.8p23F;
    const auto value_of = [&](int byte) {
#ifdef __CUDA_ARCH__
      const int bits = __dp4a(int{codes}, 1 << 8 * byte, static_cast<int>(to_bits(kAnchor)));
#else
      const std::uint32_t bits = to_bits(kAnchor) + static_cast<std::int8_t>(codes >> 8 * byte);
#endif
      return from_bits(bits) - kAnchor;
    };
    return {value_of(0), value_of(1)};
  }

  OCTAVO_HOST_DEVICE static float value(const Weights& weights, std::int64_t n, std::int64_t k) {
    return decode(*element<std::uint8_t>(weights.codes, n, k)).first;
  }
};

}  // namespace octavo::format

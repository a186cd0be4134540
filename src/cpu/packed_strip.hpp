// Where a strip of 4-bit weights lies.
#pragma once

#include <cstdint>

#include "cpu/kernels.hpp"
#include "format/description.hpp"
#include "numeric/view.hpp"

namespace octavo::cpu {

/// `channel` starts a pack.
inline PackedStrip packed_strip(const Weights& b, int channel) {
  const auto columns = [&](const ConstMatrix& matrix) {
    return matrix.data != nullptr ? element<std::int8_t>(matrix, 0, channel) : nullptr;
  };
  return {.packs = element<std::uint8_t>(b.codes, channel, 0),
          .scales = columns(b.group_scales),
          .zeros = columns(b.group_zeros),
          .scale_stride = b.group_scales.row_stride,
          .zero_stride = b.group_zeros.row_stride};
}

}  // namespace octavo::cpu

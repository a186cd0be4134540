// From a matrix's type and stride at run time to loops that know them.
#pragma once

#include <cstdint>

#include "cpu/kernels.hpp"
#include "numeric/minifloat.hpp"
#include "numeric/view.hpp"

namespace octavo::cpu {

struct Fp32 {
  using Code = float;
  static float encode(float value) { return value; }
  static float decode(float value) { return value; }
};

[[gnu::always_inline]] inline void with_float_format(DType dtype, auto body) {
  switch (dtype) {
    case DType::bf16: body(Bf16{}); break;
    case DType::fp16: body(Fp16{}); break;
    default: body(Fp32{}); break;
  }
}

[[gnu::always_inline]] inline void with_format(DType dtype, auto body) {
  if (dtype == DType::fp8) {
    body(Fp8{});
  } else {
    with_float_format(dtype, body);
  }
}

/// Calls `visit(element, i)` on `count` elements of a row.
template <class Code>
[[gnu::always_inline]] inline void for_each_element(const auto& matrix, At at, std::int64_t count,
                                                    auto visit) {
  auto* const first = element<Code>(matrix, at.row, at.col);
  const std::int64_t stride = matrix.col_stride;
  if (stride == 1) {
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < count; ++i) visit(first[i], i);
  } else {
    for (std::int64_t i = 0; i < count; ++i) visit(first[i * stride], i);
  }
}

}  // namespace octavo::cpu

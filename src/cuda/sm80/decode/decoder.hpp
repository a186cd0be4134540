// What a decoder to 16-bit operands is. Hosts can run one too.
#pragma once

#include <cstdint>

#include "format/table.hpp"
#include "numeric/pairs.hpp"

namespace octavo::gpu::sm80 {

/// A *run* is this many neighbouring codes of one channel. They share a scale.
inline constexpr int kRunValues = 16;

struct alignas(16) Run {
  std::uint32_t words[4];  // NOLINT(modernize-avoid-c-arrays): std::array is host-only.
};

/// Made from a run and a factor, which is 0, NaN or within `ScaleUnit`'s window. `pair(i)` then
/// gives values `2 * i` and `2 * i + 1` times that factor, the first in the low half. Each is
/// within about one rounding to bf16, and is exact if the factor is a power of two.
template <Format kFormat, DType kType>
class RunDecoder;

/// A word's four codes, as two pairs.
struct WidenedWord {
  std::uint32_t first;
  std::uint32_t second;
};

/// Only for a format that has promoting kernels. `widen(word)` is exact, but may give a NaN code
/// any value. `has_met_nan()` says whether there was one in any word so far.
template <Format kFormat, DType kType>
class Widener;

}  // namespace octavo::gpu::sm80

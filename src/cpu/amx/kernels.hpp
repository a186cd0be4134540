// The inner loops for AMX, which multiplies matrices in registers of 16 lines.
//
// Weights are the first operand, with a line for each channel. Tokens are the second, with a word
// of every line each. So only tokens are transposed, and sums have a line for each channel.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/kernels.hpp"

namespace octavo::cpu::amx {

inline constexpr int kSide = 16;  ///< A register's lines, and a line's words.
inline constexpr int kStripChannels = 2 * kSide;

/// What one register holds.
struct alignas(kLineBytes) Square {
  std::array<std::array<std::uint32_t, kSide>, kSide> lines;
};

inline constexpr int kSegmentCols = 128;  ///< At most.

/// The squares that `kSide` rows of one segment fill.
inline constexpr int kBf16Squares = 2 * kSegmentCols / kLineBytes;
inline constexpr int kInt8Squares = kSegmentCols / kLineBytes;

/// Some segments of a tile's tokens, in *bands* of `kSide`.
struct Panel {
  const Square* squares;  ///< `[bands, segments, squares of a segment]`
  std::span<const Segment> segments;
  int bands;  ///< One, or an even number.
};

/// A strip of weights in plain rows, from a panel's first column.
struct RowStrip {
  Rows rows;
  int first_col;
};

/// `kStripChannels` channels, over a panel's segments. Each square of their sums is transposed.
template <class Stored, class Sum>
struct Strip {
  Stored weights;
  Stored upcoming;  ///< Prefetched.
  Sum* sums;        ///< The first token's, for these channels. They are added to.
  std::ptrdiff_t sums_stride;
};

struct ScaledStrip : Strip<RowStrip, float> {
  std::array<const float*, kStripChannels> channel_scales;  ///< The first block's.
  std::ptrdiff_t scale_stride;
  const float* token_scales;  ///< `[segments, bands, kSide]`
};

template <class Stored>
using ExactStrip = Strip<Stored, std::int32_t>;

/// Takes `cols` of a band, at most a segment, and pads it with zeros both ways.
using Arrange = void (*)(const Rows& tokens, int cols, Square* out);

/// A result's bits depend on no other token or channel, and not on where panels end.
struct FormatKernels {
  void (*multiply_bf16)(const Panel& panel, const ScaledStrip& strip);
  void (*multiply_int8)(const Panel& panel, const ExactStrip<RowStrip>& strip);
};

struct Kernels {
  ByTokens<Arrange> arrange;  ///< Null for the types that AMX cannot multiply without rounding.
  std::array<FormatKernels, format::kCount> formats;
  /// Each segment is a group.
  void (*multiply_w4a8)(const Panel& panel, const ExactStrip<PackedStrip>& strip);
  /// Transposes a square of words in place.
  void (*transpose)(void* words, std::ptrdiff_t stride);
};

extern const Kernels kKernels;

}  // namespace octavo::cpu::amx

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

/// The squares that `kSide` rows of one segment fill.
inline constexpr int kFp8Squares = 2 * kSegmentCols / kLineBytes;
inline constexpr int kInt8Squares = kSegmentCols / kLineBytes;

/// Rows of neighbouring codes.
struct Codes {
  const std::uint8_t* first;
  std::ptrdiff_t row_stride;
  int rows;
};

/// Some segments of a tile's tokens, in *bands* of `kSide`.
struct Panel {
  const Square* squares;  ///< `[bands, segments, squares of a segment]`
  std::span<const Segment> segments;
  int bands;  ///< One, or an even number.
};

/// `kStripChannels` channels, over a panel's segments. Each square of their sums is transposed.
struct Fp8Strip {
  Codes weights;                                            ///< From the panel's first column.
  Codes upcoming;                                           ///< Likewise. Prefetched.
  std::array<const float*, kStripChannels> channel_scales;  ///< The first block's.
  std::ptrdiff_t scale_stride;
  const float* token_scales;  ///< `[segments, bands, kSide]`
  float* sums;                ///< The first token's, for these channels. They are added to.
  std::ptrdiff_t sums_stride;
};

/// Likewise. Each segment is a group.
struct W4A8Strip {
  PackedStrip weights;  ///< From the first group.
  PackedStrip upcoming;
  std::int32_t* sums;
  std::ptrdiff_t sums_stride;
};

struct Kernels {
  /// Each takes `cols` of a band, at most a segment, and pads it with zeros both ways.
  void (*arrange_fp8)(const Codes& tokens, int cols, Square* out);
  void (*arrange_int8)(const Codes& tokens, int cols, Square* out);
  /// A result's bits depend on no other token or channel, and not on where panels end.
  void (*multiply_fp8)(const Panel& panel, const Fp8Strip& strip);
  void (*multiply_w4a8)(const Panel& panel, const W4A8Strip& strip);
  /// Transposes a square of words in place.
  void (*transpose)(void* words, std::ptrdiff_t stride);
};

extern const Kernels kKernels;

}  // namespace octavo::cpu::amx

// The order in which INT4, MXFP4 and NVFP4 weights are kept in memory.
//
// A *record* holds all that a warp needs of 16 channels by 128 values of K, so one copy brings it:
//
//   512 bytes   the codes of the first 64 values
//   the rest    each group's scales, and then any zeros
//   512 bytes   the codes of the last 64
//
// The scales lie between the halves, so either half comes with them in one copy too. A group that
// is wider than a record is repeated in each. Records follow each other along K.
//
// Lane `4 * row + quad` has channels `row` and `row + 8`, its *pair*, as in an MMA's operand. A
// *step* is 32 values of K, of which the lane has a word for each channel. Its 16 bytes of a half
// are the pair's words for one step, and then for the next. With `k = 2 * quad`, a word's bytes
// hold values k, k + 8, k + 1 and k + 9 in their low nibbles, and those 16 further on in the high.
// So any two nibbles that are 16 bits apart make one register of an operand.
#pragma once

#include <cstddef>
#include <cstdint>

#include "format/description.hpp"
#include "numeric/host_device.hpp"
#include "numeric/integer.hpp"
#include "numeric/minifloat.hpp"
#include "numeric/pairs.hpp"
#include "numeric/view.hpp"
#include "octavo/four_bit.hpp"

namespace octavo::records {

inline constexpr int kRows = 16;
inline constexpr int kCols = 128;
inline constexpr int kPairs = kRows / 2;
inline constexpr int kStepCols = 32;
inline constexpr int kHalfCols = kCols / 2;
inline constexpr int kHalfBytes = kRows * kHalfCols / 2;
inline constexpr int kLaneBytes = 16;
inline constexpr int kSymmetricZero = 8;

/// Where things are in a record.
struct Layout {
  DType scale_type = DType::bf16;
  bool has_zeros = false;
  int log_groups = 0;   ///< A channel has this power of two of groups in a record.
  int group_bytes = 0;  ///< Between the halves.

  /// A record's groups are the widest that the format's groups are made of.
  OCTAVO_HOST_DEVICE static constexpr Layout of(const FourBitFormat& format, std::int64_t cols) {
    Layout layout{format.scale_type, format.has_zeros};
    const bool is_whole = format.group_size >= cols && size_of(format.scale_type) > 1;
    while (!is_whole && format.group_size % layout.group_cols() != 0) {
      ++layout.log_groups;
    }
    const int zero_bytes = format.has_zeros ? kPairs * layout.groups() : 0;
    layout.group_bytes = round_up(layout.scale_bytes() + zero_bytes, kLaneBytes);
    return layout;
  }

  bool operator==(const Layout&) const = default;

  OCTAVO_HOST_DEVICE constexpr int groups() const { return 1 << log_groups; }
  OCTAVO_HOST_DEVICE constexpr int group_cols() const { return kCols >> log_groups; }
  OCTAVO_HOST_DEVICE constexpr int group_of(int col) const {
    return static_cast<int>((static_cast<unsigned>(col) << log_groups) / kCols);
  }
  OCTAVO_HOST_DEVICE constexpr int bytes() const { return 2 * kHalfBytes + group_bytes; }

  /// The offset of a lane's word for one step of channel `row`.
  OCTAVO_HOST_DEVICE constexpr int word_at(int row, int quad, int step) const {
    const int lane = row % kPairs * 4 + quad;
    return step / 2 * (kHalfBytes + group_bytes) + lane * kLaneBytes + step % 2 * 8 +
           row / kPairs * 4;
  }

  // These count from the end of the first half. A pair's scales are side by side, and its zeros
  // share a byte, with the first channel's in the low nibble.
  OCTAVO_HOST_DEVICE constexpr int scale_at(int row, int group) const {
    return (2 * (row % kPairs * groups() + group) + row / kPairs) * size_of(scale_type);
  }
  OCTAVO_HOST_DEVICE constexpr int zeros_at(int pair, int group) const {
    return scale_bytes() + pair * groups() + group;
  }

  OCTAVO_HOST_DEVICE constexpr int scale_bytes() const {
    return kRows * groups() * size_of(scale_type);
  }
};

OCTAVO_HOST_DEVICE Layout layout_of(const Weights& weights) {
  return Layout::of(weights.four_bit, weights.cols);
}

/// Where value `col` of a step is: in which of four neighbouring lanes, and where in its word.
OCTAVO_HOST_DEVICE constexpr int quad_of(int col) { return col % 8 / 2; }
OCTAVO_HOST_DEVICE constexpr int shift_of(int col) {
  return col % 2 * 16 + col % 16 / 8 * 8 + col % kStepCols / 16 * 4;
}

// A decoder leaves its codes' bits at the very bottom of a 16-bit float, and needs scales from the
// very top to make up for that. So each channel's scales are *raised* by a power of two, which
// loses nothing, until the largest has the exponent below. The channel's scale takes it out again.
// NVFP4's scales have so little range that they stay as they are.

OCTAVO_HOST_DEVICE constexpr int top_exponent(DType scale_type) {
  if (scale_type == DType::fp8) return 0;
  return scale_type == DType::fp16 ? 14 : 126;
}

/// For an exponent from -126 to 127.
OCTAVO_HOST_DEVICE float power_of_two(int exponent) {
  return from_bits(static_cast<std::uint32_t>(exponent + kFp32Bias) << kFp32MantissaBits);
}

OCTAVO_HOST_DEVICE float load_scale(const void* scale, DType type) {
  if (type == DType::fp32) return *static_cast<const float*>(scale);
  if (type == DType::bf16) return Bf16::decode(*static_cast<const Bf16::Code*>(scale));
  if (type == DType::fp16) return Fp16::decode(*static_cast<const Fp16::Code*>(scale));
  const auto byte = *static_cast<const std::uint8_t*>(scale);
  return type == DType::fp8 ? Fp8::decode(byte) : E8m0::decode(byte);
}

/// One weight's parts, the slow way.
class Entry {
 public:
  OCTAVO_HOST_DEVICE Entry(const Weights& weights, std::int64_t n, std::int64_t k)
      : layout_(layout_of(weights)),
        record_(element<std::uint8_t>(weights.codes, n / kRows, k / kCols * layout_.bytes())),
        row_(static_cast<int>(n % kRows)),
        col_(static_cast<int>(k % kCols)) {}

  OCTAVO_HOST_DEVICE int code() const {
    const int word = layout_.word_at(row_, quad_of(col_), col_ / kStepCols);
    return record_[word + shift_of(col_) / 8] >> shift_of(col_) % 8 & 0xF;
  }

  OCTAVO_HOST_DEVICE int zero() const {
    if (!layout_.has_zeros) return kSymmetricZero;
    const int place = kHalfBytes + layout_.zeros_at(row_ % kPairs, layout_.group_of(col_));
    return record_[place] >> row_ / kPairs * 4 & 0xF;
  }

  /// The group's scale over the channel's.
  OCTAVO_HOST_DEVICE float scale() const {
    const int place = kHalfBytes + layout_.scale_at(row_, layout_.group_of(col_));
    return load_scale(record_ + place, layout_.scale_type) *
           power_of_two(-top_exponent(layout_.scale_type));
  }

 private:
  Layout layout_;
  const std::uint8_t* record_;
  int row_;
  int col_;
};

/// What a decoder makes of a step: a lane's share of the 16 x 16 operands of two MMAs.
using StepOperands = std::uint32_t[2][4];  // NOLINT(modernize-avoid-c-arrays): for device code.

// A format's `with_decoder<kType>(layout, pair, visit)` calls `visit` with the quickest decoder
// that turns such records into bf16 or fp16, for a lane that has this pair. A decoder has:
//
//   read(groups, step)   loads a step's `Scales` from the bytes between the halves
//   decode(first, second, scales, operands)   takes the words of the pair's two channels
//   kUnit                a power of two: an operand times this and the channel's scale is a weight

// In an 8-bit operand a lane has four neighbouring values, which records give to two lanes.

/// The first of the two quads whose words hold this one's values.
OCTAVO_HOST_DEVICE constexpr int first_source(int quad) { return quad % 2 * 2; }

/// The selector with which `permute` gathers, from their words, values `4 * quad` onwards in the
/// low nibbles and those 16 further on in the high.
OCTAVO_HOST_DEVICE constexpr int gathering(int quad) { return 0x6420 + quad / 2 * 0x1111; }

using ByteOperand = std::uint32_t[4];  // NOLINT(modernize-avoid-c-arrays): for device code.

// A format's `Fp8Decoder(layout, pair)` is exact, and leaves one scale for the whole record:
//
//   read(groups)     loads the record's `Groups`
//   decode(first, second, groups, step, operand)   takes the pair's gathered words
//   scales(groups)   the pair's: an operand times this and the channel's scale is a weight

}  // namespace octavo::records

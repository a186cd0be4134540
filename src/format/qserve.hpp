// QServe's packed 4-bit weights.
//
// Each 32 channels by 32 values of K fill 512 bytes, 16 for each lane of a warp. A lane's four
// words are its part of a 16 x 32 MMA operand in their low nibbles, and of the next 16 channels' in
// the high.
#pragma once

#include <cstdint>

#include "format/description.hpp"
#include "numeric/host_device.hpp"
#include "numeric/view.hpp"

namespace octavo::qserve {

inline constexpr int kPackSide = 32;
inline constexpr int kPackBytes = kPackSide * kPackSide / 2;
inline constexpr int kGroupCols = 128;

/// The byte that holds a code, in a matrix that is `cols` wide once padded.
OCTAVO_HOST_DEVICE std::int64_t byte_of(std::int64_t n, std::int64_t k, std::int64_t cols) {
  const std::int64_t lane = n % 8 * 4 + k % 16 / 4;
  const std::int64_t word = k % 32 / 16 * 2 + n % 16 / 8;
  return (n / 32 * (cols / 32) + k / 32) * kPackBytes + lane * 16 + word * 4 + k % 4;
}

OCTAVO_HOST_DEVICE int shift_of(std::int64_t n) { return n % 32 < 16 ? 0 : 4; }

/// A channel's column in the groups' scales and zeros. A lane's four channels share a word.
OCTAVO_HOST_DEVICE std::int64_t group_column_of(std::int64_t n) {
  return n / 32 * 32 + n % 8 * 4 + n % 32 / 8;
}

/// 128 in each byte, or as int8, -128.
inline constexpr std::uint32_t kRaise = 0x8080'8080;

/// Turns four of one channel's codes into int8 weights at once.
class Decoder {
 public:
  /// Takes the channel's byte of each word.
  OCTAVO_HOST_DEVICE Decoder(std::uint32_t scales, std::uint32_t zeros, int byte) {
#ifdef __CUDA_ARCH__
    // One instruction each, on different pipes: logic instructions are what limits decoding.
    scale_ = __dp4a(static_cast<int>(scales), 1 << 8 * byte, 0);
    raised_zeros_ = __byte_perm(zeros ^ kRaise, 0, 0x1111 * byte);
#else
    scale_ = ((scales ^ kRaise) >> 8 * byte & 0xFF) - 128;
    raised_zeros_ = ((zeros ^ kRaise) >> 8 * byte & 0xFF) * 0x0101'0101;
#endif
  }

  /// Each weight plus 128. If valid, that fills a byte and no more, so none carries into the next.
  OCTAVO_HOST_DEVICE std::uint32_t raised(std::uint32_t codes) const {
    return (codes & 0x0F0F'0F0F) * scale_ + raised_zeros_;
  }

  OCTAVO_HOST_DEVICE std::uint32_t operator()(std::uint32_t codes) const {
    return raised(codes) ^ kRaise;
  }

 private:
  std::uint32_t scale_;
  std::uint32_t raised_zeros_;
};

/// The group scales of per-channel weights, whose group zeros are 0.
inline constexpr std::uint32_t kUnitScales = 0x0101'0101;

}  // namespace octavo::qserve

namespace octavo::format {

struct QServeCodes {
  static constexpr Description kDescription{.name = "qserve",
                                            .stored = DType::int8,
                                            .code_bits = 4,
                                            .byte_tokens = DType::int8,
                                            .pack_rows = qserve::kPackSide,
                                            .group_bytes = 2,
                                            .has_zeros = true,
                                            .slots_to_bytes = 8};

  /// `code * group scale + group zero`
  OCTAVO_HOST_DEVICE static float value(const Weights& weights, std::int64_t n, std::int64_t k) {
    const auto* packs = static_cast<const std::uint8_t*>(weights.codes.data);
    const int code =
        packs[qserve::byte_of(n, k, 2 * weights.codes.cols)] >> qserve::shift_of(n) & 0xF;
    if (weights.group_scales.data == nullptr) return static_cast<float>(code);
    const auto of_group = [&](const ConstMatrix& matrix) {
      return *element<std::int8_t>(matrix, k / qserve::kGroupCols, qserve::group_column_of(n));
    };
    return static_cast<float>(code * of_group(weights.group_scales) +
                              of_group(weights.group_zeros));
  }
};

}  // namespace octavo::format

// QServe's packed weights, and the arithmetic of W4A8.
//
// Each 32 channels by 32 values of K fill 512 bytes, 16 for each lane of a warp. A lane's four
// words are its part of a 16 x 32 MMA operand in their low nibbles, and of the next 16 channels' in
// the high.
#pragma once

#include <cmath>
#include <cstdint>

#include "numeric/host_device.hpp"
#include "numeric/scale.hpp"

namespace octavo::w4a8 {

inline constexpr int kPackSide = 32;
inline constexpr int kPackBytes = kPackSide * kPackSide / 2;
inline constexpr int kGroupCols = 128;
inline constexpr int kMaxCols = 131'071;  ///< With more, an int32 sum could overflow.
inline constexpr float kInt8Max = 127.0F;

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

/// What a missing bias is taken to be: adding it changes no value, and no zero's sign.
inline constexpr float kNoBias = -0.0F;

/// For per-channel weights, this takes the bias's place.
OCTAVO_HOST_DEVICE float offset(float zero, float row_sum, float bias) {
  return fmaf(-zero, row_sum, bias);
}

OCTAVO_HOST_DEVICE float result(std::int32_t sum, float channel_scale, float token_scale,
                                float bias) {
  return fmaf(static_cast<float>(sum), channel_scale * token_scale, bias);
}

/// A row's scale, before it is rounded to its type. It is too large for that to make it zero.
OCTAVO_HOST_DEVICE float row_scale(float amax, float floor, DType stored) {
  if (to_bits(amax) > kFp32Infinity) return from_bits(kFp32Magnitude);  // One NaN everywhere.
  const float scale = max_magnitude(amax, floor) / kInt8Max;
  constexpr float kLeastFp16 = 0x1p-24F;
  return stored == DType::fp16 && scale < kLeastFp16 ? kLeastFp16 : scale;
}

/// A NaN gives 0. Its row's scale shows it.
OCTAVO_HOST_DEVICE int code_of(float quotient) {
  constexpr float kRounder = 0x1.8p23F;  // The sum's last place is 1, so the adder rounds.
  // Masks, as compilers vectorise a chain of conditions badly.
  const std::uint32_t magnitude = to_bits(quotient) & kFp32Magnitude;
  const std::uint32_t unless_nan = 0 - ((magnitude - kFp32Infinity - 1) >> 31);
  const std::uint32_t clamped = magnitude < to_bits(kInt8Max) ? magnitude : to_bits(kInt8Max);
  const float value = copysignf(from_bits(clamped & unless_nan), quotient);
  return static_cast<int>(to_bits(value + kRounder) - to_bits(kRounder));
}

}  // namespace octavo::w4a8

// From INT8 weights to bf16 or fp16.
//
// A GPU converts integers slowly. So a code is added to the bits of an *anchor*, a float whose last
// place is 1, and the anchor is then taken away.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/sm80/decode/decoder.hpp"

namespace octavo::gpu::sm80 {

template <>
class RunDecoder<Format::int8, DType::fp16> {
 public:
  OCTAVO_HOST_DEVICE RunDecoder(const Run& run, float factor)
      : run_(run), factor_(Math::of(factor, factor)) {}

  OCTAVO_HOST_DEVICE std::uint32_t pair(int i) const {
    constexpr std::uint32_t kHighByteOf1024 = 0x64;
    constexpr std::uint32_t k1152 = 0x6480'6480;
    const std::uint32_t plus_128 = run_.words[i / 2] ^ 0x8080'8080;
    const std::uint32_t anchored = permute(plus_128, kHighByteOf1024, i % 2 == 0 ? 0x4140 : 0x4342);
    return Math::multiply(Math::subtract(anchored, k1152), factor_);
  }

 private:
  using Math = Pairs<DType::fp16>;

  Run run_;
  std::uint32_t factor_;
};

/// bf16's mantissa is too short for a code, so this works in fp32. One fused multiply-add both
/// scales and takes the anchor away. The factor loses two bits so that its product with the anchor
/// is exact.
template <>
class RunDecoder<Format::int8, DType::bf16> {
 public:
  OCTAVO_HOST_DEVICE RunDecoder(const Run& run, float factor)
      : run_(run), factor_(from_bits(to_bits(factor) & ~3U)), offset_(-kAnchor * factor_) {}

  OCTAVO_HOST_DEVICE std::uint32_t pair(int i) const {
    return Pairs<DType::bf16>::of(value(2 * i), value(2 * i + 1));
  }

 private:
  static constexpr float kAnchor = 0x1.8p23F;

  OCTAVO_HOST_DEVICE float value(int i) const {
    const std::uint32_t word = run_.words[i / 4];
#ifdef __CUDA_ARCH__
    const int bits =
        __dp4a(static_cast<int>(word), 1 << i % 4 * 8, static_cast<int>(to_bits(kAnchor)));
#else
    const std::uint32_t bits = to_bits(kAnchor) + static_cast<std::int8_t>(word >> i % 4 * 8);
#endif
    return fmaf(from_bits(bits), factor_, offset_);
  }

  Run run_;
  float factor_;
  float offset_;
};

}  // namespace octavo::gpu::sm80

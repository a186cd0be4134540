// The inner loops, which are compiled once for each instruction set. All else is compiled once.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "format/qserve.hpp"
#include "octavo/matrix.hpp"

namespace octavo::cpu {

inline constexpr int kLineBytes = 64;

/// Where some neighbouring elements of a row start.
struct At {
  std::int64_t row = 0;
  std::int64_t col = 0;
};

/// Neighbouring elements of a row of bf16, fp16 or fp32.
struct Run {
  const ConstMatrix& source;
  At at;
  std::int64_t count;
};

/// Every instruction set gives the reference's bits.
struct RowKernels {
  void (*load)(const ConstMatrix& source, At at, std::span<float> values);
  void (*store)(const Matrix& out, At at, std::span<const float> values);
  float (*amax)(const Run& run, float so_far);
  /// Stores `value / scale` as FP8 or INT8. `scale` was made from an `amax` that covers the run.
  void (*encode)(const Run& run, float scale, const Matrix& codes, At at);
  /// In the order that activation.hpp states.
  float (*sum)(std::span<const float> values);
  float (*sum_of_squares)(std::span<const float> values);
  void (*gate)(std::span<float> gates, const float* ups, float limit);
  void (*add_weighted)(std::span<float> sums, const float* values, float weight);
};

// FP8 is multiplied as dot products, with vectors along K. A *segment* of K lies within one block
// of scales, and a *span* is a few segments.
inline constexpr int kSegmentCols = 128;
inline constexpr int kSegmentAlignment = 32;  ///< Segments are padded with zeros to a multiple.
inline constexpr int kSpanSegments = 8;
inline constexpr int kSpanCols = kSpanSegments * kSegmentCols;
inline constexpr int kStripChannels = 4;

struct Segment {
  int block;
  int first;
  int count;

  int end() const { return first + count; }
};

/// `first` is the end of the segment before.
inline Segment segment_at(int first, int k, int block_cols) {
  return {first / block_cols, first,
          std::min({kSegmentCols, block_cols - first % block_cols, k - first})};
}

/// The value of a code without its sign, for tables.
consteval float fp8_magnitude(int code) {
  if (code == 127) return __builtin_nanf("");
  const int exponent = code / 8;
  const int steps = exponent == 0 ? code : (8 + code % 8) << (exponent - 1);
  return static_cast<float>(steps) * 0x1p-9F;
}

/// A row's span, in a format that the instruction set multiplies.
struct alignas(kLineBytes) WideSpan {
  std::array<float, kSpanCols> words;
  std::array<float, kSpanSegments> scales;
};

struct Fp8Strip {
  const WideSpan* channels;  ///< `kStripChannels` of them.
  const WideSpan* tokens;
  int token_count;
  int segments;
  int segment_cols;
  float* sums;  ///< The first token's, for these channels. They are added to.
  std::ptrdiff_t sums_stride;
};

struct Fp8Kernels {
  /// `count` is a multiple of `kSegmentAlignment`. As many bytes at `upcoming` are prefetched.
  void (*widen_weights)(const std::uint8_t* codes, int count, const std::uint8_t* upcoming,
                        WideSpan& out);
  void (*widen_tokens)(const std::uint8_t* codes, int count, WideSpan& out);
  /// A result's bits depend on no other token or channel.
  void (*multiply)(const Fp8Strip& strip);
};

/// A token's share of a group. Each word of four codes lies where a line of packed weights has the
/// same values of K, and so twice: the line's neighbouring words belong to two channels.
struct alignas(kLineBytes) TokenGroup {
  std::array<std::uint32_t, 2 * qserve::kGroupCols / 4> words;
};

/// The packed weights of 32 channels. Each group takes `kGroupBytes`.
struct PackedStrip {
  const std::uint8_t* packs;
  const std::int8_t* scales;  ///< The first group's. Null for per-channel weights.
  const std::int8_t* zeros;
  std::ptrdiff_t scale_stride;
  std::ptrdiff_t zero_stride;
};

inline constexpr std::ptrdiff_t kGroupBytes = qserve::kGroupCols * qserve::kPackSide / 2;

/// 32 channels over all of K.
struct W4A8Strip {
  PackedStrip weights;
  const std::uint8_t* end_of_weights;
  int groups;
  const TokenGroup* tokens;        ///< `[token_count, groups]`
  const std::int32_t* token_sums;  ///< Likewise.
  int token_count;
  std::int32_t* sums;  ///< The first token's, for these channels. They are overwritten.
  std::ptrdiff_t sums_stride;
};

struct W4A8Kernels {
  /// Returns the sum of the group's codes.
  std::int32_t (*arrange)(const std::int8_t* codes, TokenGroup& out);
  void (*multiply)(const W4A8Strip& strip);
  /// Turns `biases` into results. `zeros` is null for per-group weights.
  void (*finish)(std::span<float> biases, const std::int32_t* sums, const float* scales,
                 const float* zeros, float token_scale, float row_sum);
};

struct Kernels {
  RowKernels rows;
  Fp8Kernels fp8;
  W4A8Kernels w4a8;
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx512Bf16Kernels;

}  // namespace octavo::cpu

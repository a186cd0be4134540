// The inner loops, which are compiled once for each instruction set. All else is compiled once.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "format/qserve.hpp"
#include "format/records.hpp"
#include "format/table.hpp"
#include "numeric/gate.hpp"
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
  float (*sum_of_squares)(std::span<const float> values);
  void (*gate)(std::span<float> gates, const float* ups, float limit);
  void (*any_gate)(std::span<float> gates, const float* ups, GateFunction function);
  void (*add_weighted)(std::span<float> sums, const float* values, float weight);
  /// The same, with negative values as 0.
  void (*add_rectified)(std::span<float> sums, const float* values, float weight);
  /// Turns `biases` into the results of exact sums. `zeros` is null unless the channels have any.
  void (*finish)(std::span<float> biases, const std::int32_t* sums, const float* scales,
                 const float* zeros, float token_scale, float row_sum);
};

/// Columns that lie within one block of scales.
struct Segment {
  int block;
  int first;
  int count;

  int end() const { return first + count; }
};

/// `first` is the end of the segment before.
inline Segment segment_at(int first, int k, int block_cols, int most_cols) {
  return {first / block_cols, first,
          std::min({most_cols, block_cols - first % block_cols, k - first})};
}

/// Rows of neighbouring elements.
struct Rows {
  const std::uint8_t* first;
  std::ptrdiff_t stride;  ///< In bytes.
  int count;

  /// Rows past the last repeat it.
  const std::uint8_t* row(int i) const { return first + std::min(i, count - 1) * stride; }
};

/// Only as far as L2: on Zen 4, sending weights to L1 is no faster than not prefetching at all.
/// Always inlined, as are its callers: GCC may take a call that only prefetches to have no effect.
[[gnu::always_inline]] inline void prefetch_weights(const void* line) {
  __builtin_prefetch(line, 0, 2);
}

/// Prefetches rows in the order of their addresses. Memory serves that much faster than the order
/// in which a strip is read, a little of each row at a time.
class Lookahead {
 public:
  /// The first `bytes` of each row.
  Lookahead(const Rows& rows, std::ptrdiff_t bytes) : rows_(rows), bytes_(bytes) {}

  [[gnu::always_inline]] void prefetch_line() {
    prefetch_weights(rows_.first + byte_);
    byte_ += kLineBytes;
    if (byte_ >= bytes_) [[unlikely]] {
      byte_ = 0;
      if (--rows_.count > 0) rows_.first += rows_.stride;
    }
  }

 private:
  Rows rows_;
  std::ptrdiff_t bytes_;
  std::ptrdiff_t byte_ = 0;
};

// Weights in plain rows are multiplied as dot products, by a *strip* of channels and a *span* of
// segments at a time. Both sides are first widened to a type that the instruction set multiplies.
inline constexpr int kMostStripChannels = 16;
inline constexpr int kSpanBytes = 1024;  ///< Of a widened row. A strip then takes half of L1.
inline constexpr int kSpanSegments = 16;
inline constexpr int kSpareSpans = 8;  ///< After a panel, so that prefetches stay within it.
inline constexpr int kLaneCodes = 16;  ///< Segments are padded with zeros to a multiple.

struct alignas(kLineBytes) TokenSpan {
  std::array<std::byte, kSpanBytes> values;
  std::array<float, kSpanSegments> scales;
  std::int32_t excess;  ///< By which integer sums are too large, if the weights are raised.
};

struct alignas(kLineBytes) WeightSpan {
  std::array<std::byte, std::size_t{kMostStripChannels} * kSpanBytes> steps;
  std::array<std::array<float, kMostStripChannels>, kSpanSegments> scales;
};

struct DotStrip {
  const WeightSpan* weights;
  const TokenSpan* tokens;
  int token_count;
  int cols;
  int segment_cols;  ///< The last segment may have fewer.
  /// The first token's, for these channels. They are added to. INT8 tokens have int32 sums and one
  /// segment, whose scales are not applied. Others have fp32 sums.
  void* sums;
  std::ptrdiff_t sums_stride;
};

struct TokenKernels {
  int span_cols;
  /// It may read on to a multiple of `kLineBytes` columns.
  void (*widen)(const std::uint8_t* values, int cols, TokenSpan& out);
};

/// For one format of weights and one type of token.
struct DotKernels {
  TokenKernels tokens;
  int strip_channels;
  /// As much of `upcoming` is prefetched.
  void (*widen_weights)(const Rows& codes, int cols, WeightSpan& out, Lookahead& upcoming);
  /// A result's bits depend on no other token or channel.
  void (*multiply)(const DotStrip& strip);
};

// Weights in records are multiplied by the same spans of tokens. A strip is a few vectors with a
// word for each channel, and a pair's two channels side by side. A *slice* is the narrowest group.
inline constexpr int kRecordVectors = 4;
inline constexpr int kMostRecordChannels = kRecordVectors * kLineBytes / 4;
inline constexpr int kSliceCols = kLaneCodes;
inline constexpr int kRecordSlices = records::kCols / kSliceCols;

/// A strip's records at one place along K.
struct StoredStrip {
  Rows records;
  Rows upcoming;  ///< Records that are prefetched from `kHalfBytes` on.
  records::Layout layout;
};

/// The same, transposed. Rows have a word for each of the strip's channels.
struct alignas(kLineBytes) ChannelWords {
  template <class Word, std::size_t kRows>
  using Table = std::array<Word, kRows * kMostRecordChannels>;

  Table<std::uint32_t, records::kCols / 8> codes;  ///< A row for each step and quad.
  Table<float, kRecordSlices> scales;              ///< A row for each group, as `Entry::scale`.
  Table<std::uint32_t, kRecordSlices> zeros;       ///< Likewise, in every byte of the word.
};

struct RecordStrip {
  const ChannelWords* weights;
  Rows upcoming;            ///< Records that are prefetched as far as `kHalfBytes`.
  Rows next;                ///< The records to be read next, which are brought on from L2 to L1.
  const TokenSpan* tokens;  ///< Their scales are not applied.
  int token_count;
  int first_col;  ///< Within the span.
  int slices;
  int log_group_slices;
  float* sums;  ///< The first token's, for these channels. They are added to.
  std::ptrdiff_t sums_stride;
};

/// For one format of weights and one type of token.
struct RecordKernels {
  TokenKernels tokens;
  int strip_channels;
  float unit;  ///< What the sums count.
  /// It leaves the zeros alone unless the records have any.
  void (*read)(const StoredStrip& strip, ChannelWords& out);
  /// A result's bits depend on no other token or channel.
  void (*multiply)(const RecordStrip& strip);
};

/// An entry for each type of token.
template <class Entry>
struct ByTokens {
  Entry fp8{};
  Entry int8{};
  Entry bf16{};
  Entry fp16{};
  Entry fp32{};

  const Entry& operator[](DType tokens) const {
    switch (tokens) {
      case DType::fp8: return fp8;
      case DType::int8: return int8;
      case DType::bf16: return bf16;
      case DType::fp16: return fp16;
      default: return fp32;
    }
  }
};

template <class Entry>
using ByOperands = std::array<ByTokens<Entry>, format::kCount>;

template <class Entry>
const Entry& entry_for(const ByOperands<Entry>& table, const format::Operands& operands) {
  return table.at(static_cast<std::size_t>(operands.weights))[operands.tokens];
}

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
};

struct Kernels {
  RowKernels rows;
  ByOperands<DotKernels> dots;
  ByOperands<RecordKernels> records;
  W4A8Kernels w4a8;
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kAvx512Bf16Kernels;

}  // namespace octavo::cpu

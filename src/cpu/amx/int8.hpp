// Products in int8. A stage is a few segments.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/amx/pipeline.hpp"
#include "cpu/amx/rows.hpp"
#include "cpu/decoders/decoder.hpp"
#include "numeric/integer.hpp"

namespace octavo::cpu::amx {

inline constexpr int kSegmentShares = 8;

[[gnu::always_inline]] inline void arrange_bytes(const Rows& tokens, int cols, Square* out) {
  for (int col = 0; col < kSegmentCols; col += kLineBytes, ++out) {
    store_at(out, transposed_bytes(tokens, col, cols));
  }
}

/// Decodes and prefetches a segment of weights in plain rows.
template <class Codes>
struct RowReader {
  using Stored = RowStrip;

  static void decode(const RowStrip& weights, const Segment& segment, StepWeights* out) {
    const SegmentRows<Codes> rows(weights, segment);
    const int cols = segment.count;
    for (int channel = 0; channel < kStripChannels; ++channel) {
#pragma GCC unroll 2
      for (int col = 0; col < kSegmentCols; col += kLineBytes) {
        out[col / kLineBytes][channel] =
            col < cols ? Words(Decoder<Codes>::to_int8(rows.codes(channel, col))) : Words{};
      }
    }
  }

  [[gnu::always_inline]] static void prefetch(const RowStrip& weights, const Segment& segment,
                                              int share) {
    constexpr int kChannels = kStripChannels / kSegmentShares;
    const SegmentRows<Codes> rows(weights, segment);
#pragma GCC unroll 4
    for (int i = 0; i < kChannels; ++i) rows.prefetch(share * kChannels + i);
  }
};

/// The sums are exact, so each pass takes them up where the last stage left them.
template <class Reader, int kBands>
class Int8Stages {
  using Stored = Reader::Stored;
  static constexpr int kSegments = 8;  // 32 KB once decoded.

 public:
  static constexpr int kSegmentSquares = kInt8Squares;
  static constexpr int kSteps = kSegments * kInt8Squares;
  static constexpr int kShares = kSegments * kSegmentShares;
  static constexpr int kStagesAhead = 2;

  struct Prefetcher {
    [[gnu::always_inline]] void prefetch(unsigned share) const {
      if (share / kSegmentShares >= segments.size()) return;
      Reader::prefetch(weights, segments[share / kSegmentShares], share % kSegmentShares);
    }

    Stored weights;
    std::span<const Segment> segments;
  };

  Int8Stages(const Panel& panel, const ExactStrip<Stored>& strip)
      : segments_(panel.segments), strip_(strip) {}

  template <int kSums, int kWeights, int kTokens>
  static void add_products() {
    add_int8_products<kSums, kWeights, kTokens>();
  }

  const ExactStrip<Stored>& strip() const { return strip_; }
  int count() const { return ceil_div(static_cast<int>(segments_.size()), kSegments); }

  /// Returns how many steps it filled.
  int decode(int stage, StepWeights* out) const {
    int steps = 0;
    for (const Segment& segment : segments_of(stage)) {
      Reader::decode(strip_.weights, segment, out + steps);
      steps += kInt8Squares;
    }
    return steps;
  }

  Prefetcher prefetcher(const Stored& weights, int stage) const {
    return {weights, segments_of(stage)};
  }

  void start_pass(int first_band) const {
    for_each_sum<kBands>([&]<int kSums>(int half, int band) {
      load<kSums>(sums_of(half, first_band + band), 4 * strip_.sums_stride);
    });
  }

  static void after_step(int /*step*/) {}

  void end_pass(int /*stage*/, int first_band) const {
    for_each_sum<kBands>([&]<int kSums>(int half, int band) {
      store<kSums>(sums_of(half, first_band + band), 4 * strip_.sums_stride);
    });
  }

  static void finish() {}

 private:
  std::span<const Segment> segments_of(std::size_t stage) const {
    const auto rest = segments_.subspan(stage * kSegments);
    return rest.first(std::min<std::size_t>(kSegments, rest.size()));
  }

  std::int32_t* sums_of(int half, int band) const {
    return strip_.sums + (band * strip_.sums_stride + half) * kSide;
  }

  std::span<const Segment> segments_;
  const ExactStrip<Stored>& strip_;
};

}  // namespace octavo::cpu::amx

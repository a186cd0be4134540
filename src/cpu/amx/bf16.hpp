// Products in bf16, which holds every code exactly. A stage is one segment.
//
// Each 64 columns make two steps: the even ones, and the odd. A value then stays in its code's
// word, so tokens' codes can be transposed before they are widened.
#pragma once

#include <immintrin.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/amx/pipeline.hpp"
#include "cpu/amx/rows.hpp"
#include "cpu/decoders/decoder.hpp"
#include "cpu/isa/vbmi.hpp"
#include "numeric/integer.hpp"

namespace octavo::cpu::amx {

/// The even codes, and the odd.
template <class Codes>
[[gnu::always_inline]] inline std::array<Words, 2> widen(Vbmi::Bytes codes) {
  const auto values = Decoder<Codes>::template decode<Vbmi>(codes);
  const auto low = Shorts(values.low);
  const auto high = Shorts(values.high);
  return {Words(high << 8 | (low & 0x00FF)), Words((high & 0xFF00) | low >> 8)};
}

template <class Codes>
[[gnu::always_inline]] inline void arrange_codes(const Rows& tokens, int cols, Square* out) {
  for (int col = 0; col < cols; col += kLineBytes, out += 2) {
    const Lines lines = transposed_bytes(tokens, col, cols);
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) {
      const auto [even, odd] = widen<Codes>(Vbmi::Bytes(lines[i]));
      store_at(&out[0].lines[i], even);
      store_at(&out[1].lines[i], odd);
    }
  }
}

/// Two neighbouring lines have the four columns that one line of codes would.
[[gnu::always_inline]] inline void arrange_halves(const Rows& tokens, int cols, Square* out) {
  constexpr int kHalfCols = kLineBytes / 2;
  for (int col = 0; col < round_up(cols, kLineBytes); col += kHalfCols) {
    const Lines lines = transposed_bytes(tokens, 2 * col, 2 * cols);
    Square* const steps = out + std::ptrdiff_t{2} * (col / kLineBytes);
#pragma GCC unroll 8
    for (int i = 0; i < kSide; i += 2) {
      const int line = col % kLineBytes / 4 + i / 2;
      store_at(&steps[0].lines[line], lines[i + 1] << 16 | (lines[i] & 0xFFFF));
      store_at(&steps[1].lines[line], (lines[i + 1] & 0xFFFF'0000) | lines[i] >> 16);
    }
  }
}

/// Each pass sums one segment. The vector units scale and add those partial sums during the next
/// pass, while the matrix unit is busy.
template <class Codes, int kBands>
class Bf16Stages {
 public:
  static constexpr int kSegmentSquares = kBf16Squares;
  static constexpr int kSteps = kBf16Squares;
  static constexpr int kShares = kStripChannels;
  static constexpr int kStagesAhead = 4;

  Bf16Stages(const Panel& panel, const ScaledStrip& strip)
      : segments_(panel.segments), bands_(panel.bands), strip_(strip) {}

  template <int kSums, int kWeights, int kTokens>
  static void add_products() {
    add_bf16_products<kSums, kWeights, kTokens>();
  }

  const ScaledStrip& strip() const { return strip_; }
  int count() const { return static_cast<int>(segments_.size()); }

  /// Returns how many steps it filled.
  int decode(int stage, StepWeights* out) const {
    const SegmentRows<Codes> weights(strip_.weights, segments_[stage]);
    const int cols = segments_[stage].count;
    for (int channel = 0; channel < kStripChannels; ++channel) {
#pragma GCC unroll 2
      for (int col = 0, step = 0; col < kSegmentCols; col += kLineBytes, step += 2) {
        if (col >= cols) break;
        const auto [even, odd] = widen<Codes>(weights.codes(channel, col));
        out[step][channel] = even;
        out[step + 1][channel] = odd;
      }
    }
    return 2 * ceil_div(cols, kLineBytes);
  }

  /// A share is one channel.
  SegmentRows<Codes> prefetcher(const RowStrip& weights, int stage) const {
    return {weights, segments_[stage]};
  }

  static void start_pass(int /*band*/) {
    for_each_sum<kBands>([]<int kSums>(int, int) { clear<kSums>(); });
  }

  void after_step(int step) {
    if (sums_ != nullptr) add_partial_sums(step);
  }

  void end_pass(int stage, int first_band) {
    for_each_sum<kBands>(
        [&]<int kSums>(int half, int band) { store<kSums>(&partial_[band][half * kSide]); });
    sums_ = strip_.sums + strip_.sums_stride * first_band * kSide;
    token_scales_ = strip_.token_scales + (std::ptrdiff_t{stage} * bands_ + first_band) * kSide;
    scale_index_ = segments_[stage].block * strip_.scale_stride;
  }

  void finish() {
    for (int step = 0; step < kSteps; ++step) after_step(step);
  }

 private:
  /// One step's share of the last pass.
  void add_partial_sums(int step) {
    constexpr int kChannels = kStripChannels / kSteps;
    // Copies, as the compiler cannot tell that stores to the sums leave them alone.
    const std::ptrdiff_t stride = strip_.sums_stride;
    const std::ptrdiff_t scale_index = scale_index_;
    const auto token_scales = load_as<std::array<Floats, kBands>>(token_scales_);
    const std::ptrdiff_t first = std::ptrdiff_t{step} * kChannels;
    float* line = sums_ + first % kSide * stride + first / kSide * kSide;
#pragma GCC unroll 8
    for (std::ptrdiff_t channel = first; channel < first + kChannels; ++channel, line += stride) {
      const float scale = strip_.channel_scales[channel][scale_index];
#pragma GCC unroll 2
      for (int band = 0; band < kBands; ++band) {
        float* sums = line + stride * band * kSide;
        store_at(sums, _mm512_fmadd_ps(partial_[band][channel], token_scales[band] * scale,
                                       load_as<Floats>(sums)));
      }
    }
  }

  std::array<std::array<Floats, kStripChannels>, kBands> partial_;
  std::span<const Segment> segments_;
  int bands_;
  const ScaledStrip& strip_;
  // Where the last pass's partial sums belong, and their scales.
  float* sums_ = nullptr;
  const float* token_scales_ = nullptr;
  std::ptrdiff_t scale_index_ = 0;
};

}  // namespace octavo::cpu::amx

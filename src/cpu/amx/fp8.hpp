// FP8 as bf16, which holds every code exactly. A stage is one segment.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "cpu/amx/pipeline.hpp"
#include "numeric/integer.hpp"

namespace octavo::cpu::amx {

/// One byte of the bf16 value of each code without a sign. AMX flushes subnormals, so these are
/// true values, which are all normal.
consteval std::array<std::uint8_t, 128> bf16_bytes(int byte) {
  std::array<std::uint8_t, 128> bytes{};
  for (int code = 0; code < 128; ++code) {
    bytes[code] = std::bit_cast<std::uint32_t>(fp8_magnitude(code)) >> (16 + 8 * byte) & 0xFF;
  }
  return bytes;
}

/// The even codes, and the odd. Each value stays in its code's word, so that lines may be
/// transposed first. The order along K does not matter, as both sides have the same.
[[gnu::always_inline]] inline std::array<Words, 2> widen(Words codes) {
  static constexpr std::array kTables = {bf16_bytes(0), bf16_bytes(1)};
  const auto look_up = [&](int byte) {
    return Shorts(_mm512_permutex2var_epi8(load_as<__m512i>(kTables[byte].data()), __m512i(codes),
                                           load_as<__m512i>(&kTables[byte][kLineBytes])));
  };
  const Shorts low = look_up(0);
  const Shorts high = look_up(1) | (Shorts(codes) & 0x8080);
  return {Words(high << 8 | (low & 0x00FF)), Words((high & 0xFF00) | low >> 8)};
}

[[gnu::always_inline]] inline void arrange_as_bf16(const Codes& tokens, int cols, Square* out) {
  for (int col = 0; col < cols; col += kLineBytes, out += 2) {
    const Lines lines = transposed_codes(tokens, col, cols);
#pragma GCC unroll 16
    for (int i = 0; i < kSide; ++i) {
      const auto [even, odd] = widen(lines[i]);
      store_at(&out[0].lines[i], even);
      store_at(&out[1].lines[i], odd);
    }
  }
}

/// Each pass sums one segment. The vector units scale and add those partial sums during the next
/// pass, while the matrix unit is busy.
template <int kBands>
class Fp8Format {
 public:
  static constexpr int kSegmentSquares = kFp8Squares;
  static constexpr int kSteps = kFp8Squares;
  static constexpr int kShares = kStripChannels;
  static constexpr int kStagesAhead = 4;

  /// A share is one channel.
  struct Prefetcher {
    [[gnu::always_inline]] void prefetch(int channel) const {
      __builtin_prefetch(row_of(weights, channel), 0, 2);
      __builtin_prefetch(row_of(weights, channel) + last_col, 0, 2);
    }

    Codes weights;
    int last_col;
  };

  Fp8Format(const Panel& panel, const Fp8Strip& strip)
      : segments_(panel.segments), bands_(panel.bands), strip_(strip) {}

  template <int kSums, int kWeights, int kTokens>
  static void add_products() {
    add_bf16_products<kSums, kWeights, kTokens>();
  }

  const Fp8Strip& strip() const { return strip_; }
  int stages() const { return static_cast<int>(segments_.size()); }

  /// Returns how many steps it filled.
  int decode(int stage, StepWeights* out) const {
    const Codes weights = from(strip_.weights, stage);
    const int cols = segments_[stage].count;
    for (int channel = 0; channel < kStripChannels; ++channel) {
      const std::uint8_t* codes = row_of(weights, channel);
#pragma GCC unroll 2
      for (int col = 0, step = 0; col < kSegmentCols; col += kLineBytes, step += 2) {
        if (col >= cols) break;
        const auto [even, odd] = widen(load_bytes(codes + col, first_bytes(cols - col)));
        out[step][channel] = even;
        out[step + 1][channel] = odd;
      }
    }
    return 2 * ceil_div(cols, kLineBytes);
  }

  Prefetcher prefetcher(const Codes& weights, int stage) const {
    return {from(weights, stage), segments_[stage].count - 1};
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
  /// Channels past the matrix's edge repeat its last.
  static const std::uint8_t* row_of(const Codes& codes, int channel) {
    return codes.first + std::min(channel, codes.rows - 1) * codes.row_stride;
  }

  Codes from(Codes codes, int stage) const {
    codes.first += segments_[stage].first - segments_[0].first;
    return codes;
  }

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
  const Fp8Strip& strip_;
  // Where the last pass's partial sums belong, and their scales.
  float* sums_ = nullptr;
  const float* token_scales_ = nullptr;
  std::ptrdiff_t scale_index_ = 0;
};

}  // namespace octavo::cpu::amx

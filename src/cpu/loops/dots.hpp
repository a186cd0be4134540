// The inner loops for weights in plain rows, of any format and by any type of token.
//
// Each 16-byte lane of a vector belongs to one channel, and a token's 16 bytes are repeated in
// every lane. Whole vectors along K would finish a block of scales in four steps, and then spend a
// fifth of their time scaling. One word for each channel would need the weights transposed, which a
// single token cannot repay. Lanes need neither, so one loop serves every batch.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cpu/decoders/decoder.hpp"
#include "cpu/kernels.hpp"
#include "cpu/loops/operands.hpp"
#include "cpu/loops/vectors.hpp"

namespace octavo::cpu {

template <class Isa, class Operands>
class DotLoops {
  using Value = Operands::Value;
  using Bytes = Isa::Bytes;
  using Floats = Isa::Floats;
  using Sums = Operands::Sums;

  static constexpr int kLanes = sizeof(Bytes) / kLaneBytes;
  /// A *step* along K is a lane deep. Lane `i` of its vector `v` has channel `4 * i + v`.
  static constexpr int kStepVectors = 4;
  static constexpr int kStepCols = kLaneBytes / sizeof(Value);
  using Step = std::array<Bytes, kStepVectors>;

 public:
  static constexpr int kChannels = kLanes * kStepVectors;
  static constexpr int kSpanCols = kSpanBytes / sizeof(Value);

  template <class Codes>
  [[gnu::flatten]] static void widen_weights(const Rows& codes, int cols, WeightSpan& out,
                                             Lookahead& upcoming) {
    constexpr int kBits = Codes::kDescription.code_bits;
    // Over this many columns, the lanes together read a cache line's worth.
    constexpr int kLineCols = 8 * kLineBytes / kBits / kLanes;
    Lookahead ahead = upcoming;  // A copy stays in registers, whatever the stores may alias.
    for (int vector = 0; vector < kStepVectors; ++vector) {
      std::array<const std::uint8_t*, kLanes> rows;
      for (int i = 0; i < kLanes; ++i) rows[i] = codes.row(kStepVectors * i + vector);
      std::byte* place = out.steps.data() + vector * sizeof(Bytes);
      const auto widen = [&](std::size_t col) {
        const Bytes lanes = Isa::join([&](int i) {
          return Decoder<Codes>::template load<kLaneCodes>(rows[i] + col / (8 / kBits));
        });
        for (const auto operand : Operands::template operands<Decoder<Codes>>(lanes)) {
          store_at(place, kRaisesWeights<Operands> ? Bytes(operand) ^ -128 : Bytes(operand));
          place += sizeof(Step);
        }
      };
      int col = 0;
      for (; col + kLineCols <= cols; col += kLineCols) {
        ahead.prefetch_line();
#pragma GCC unroll 4
        for (int i = 0; i < kLineCols; i += kLaneCodes) widen(col + i);
      }
      for (; col < cols; col += kLaneCodes) widen(col);
    }
    upcoming = ahead;
  }

  template <class Codes>
  [[gnu::flatten]] static void widen_codes(const std::uint8_t* codes, int cols, TokenSpan& out) {
    std::byte* place = out.values.data();
    for (std::ptrdiff_t col = 0; col < cols; col += sizeof(Bytes)) {
      const Bytes lanes = dealt(load_as<Bytes>(codes + col));
      for (const auto operand : Operands::template operands<Decoder<Codes>>(lanes)) {
        store_at(place, operand);
        place += sizeof operand;
      }
    }
    if constexpr (kRaisesWeights<Operands>) {
      std::int32_t sum = 0;
      for (int col = 0; col < cols; ++col) sum += static_cast<std::int8_t>(out.values[col]);
      out.excess = 128 * sum;
    }
  }

  template <class Format>
  [[gnu::flatten]] static void widen_floats(const std::uint8_t* floats, int cols, TokenSpan& out) {
    using Code = Format::Code;
    const auto* const values = reinterpret_cast<const Code*>(floats);
    for (std::ptrdiff_t col = 0; col < cols; col += sizeof(Bytes) / sizeof(Value)) {
      if constexpr (std::is_same_v<Code, Value>) {
        store_at(&out.values[col * sizeof(Value)], load_as<Bytes>(values + col));
      } else {
        store_at(&out.values[col * sizeof(Value)], Isa::widen(Format{}, values + col));
      }
    }
  }

  [[gnu::flatten]] static void multiply(const DotStrip& strip) {
    in_batches<Operands::kTokens>(
        strip.token_count, [&](int first, auto size) { multiply_batch<size>(strip, first); });
  }

 private:
  template <int kTokens>
  using BatchSums = std::array<std::array<Sums, kStepVectors>, kTokens>;

  /// Deals one row's codes to the lanes, a step's worth to each in turn. Decoding keeps them in
  /// their lanes, so its vectors are then in the order of K.
  static Bytes dealt(Bytes codes) {
    using Words = Vector<std::uint32_t, sizeof(Bytes)>;
    constexpr auto kSource = [](int word) {
      constexpr int kStepWords = kStepCols / 4;
      return (word % 4 / kStepWords * kLanes + word / 4) * kStepWords + word % kStepWords;
    };
    return Bytes(shuffle<kSource>(Words(codes), Words(codes)));
  }

  /// One step's share of a batch's spans, which lie together in L2. The processor's own prefetcher
  /// does not keep up with so many short runs.
  [[gnu::always_inline]] static void prefetch_batch(const TokenSpan* tokens, std::size_t byte) {
    static_assert(Operands::kTokens < kSpareSpans);
    constexpr int kRate = Operands::kTokens + 1;  // Enough to cover the scales too.
#pragma GCC unroll 2
    for (int i = 0; i < kRate * kLaneBytes; i += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const std::byte*>(tokens) + byte * kRate + i);
    }
  }

  template <int kTokens>
  static BatchSums<kTokens> dot(const WeightSpan& weights, const TokenSpan* tokens, int first_col,
                                int end_col) {
    BatchSums<kTokens> sums;
#pragma GCC unroll 32
    for (int i = 0; i < kTokens * kStepVectors; ++i)
      sums[i / kStepVectors][i % kStepVectors] = Sums{};
    std::size_t byte = first_col * sizeof(Value);
    do {
      if constexpr (kTokens == Operands::kTokens) prefetch_batch(tokens + kTokens, byte);
      std::array<Bytes, kTokens> x;
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) x[t] = Isa::repeat_lane(&tokens[t].values[byte]);
#pragma GCC unroll 4
      for (int v = 0; v < kStepVectors; ++v) {
        const auto w = load_as<Bytes>(&weights.steps[byte * kChannels + v * sizeof(Bytes)]);
#pragma GCC unroll 8
        for (int t = 0; t < kTokens; ++t) sums[t][v] = Operands::add_products(sums[t][v], w, x[t]);
      }
      byte += kLaneBytes;
    } while (byte < end_col * sizeof(Value));
    return sums;
  }

  /// One sum for each channel, in their order. Each lane's words are added in the same way.
  static Sums totals(const std::array<Sums, kStepVectors>& sums) {
    const auto add_neighbours = [](Sums a, Sums b) {
      return Sums(shuffle_lanes<0, 2, 4, 6>(Floats(a), Floats(b))) +
             Sums(shuffle_lanes<1, 3, 5, 7>(Floats(a), Floats(b)));
    };
    return add_neighbours(add_neighbours(sums[0], sums[1]), add_neighbours(sums[2], sums[3]));
  }

  template <int kTokens>
  static void multiply_batch(const DotStrip strip, int first_token) {
    const TokenSpan* const tokens = strip.tokens + first_token;
    for (int segment = 0, col = 0; col < strip.cols; ++segment, col += strip.segment_cols) {
      const auto partial =
          dot<kTokens>(*strip.weights, tokens, col, std::min(col + strip.segment_cols, strip.cols));
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) {
        auto* const place =
            static_cast<std::uint32_t*>(strip.sums) + (first_token + t) * strip.sums_stride;
        auto sums = load_as<Sums>(place);
        if constexpr (std::is_same_v<Sums, Floats>) {
          const auto scales = load_as<Floats>(&strip.weights->scales[segment]);
          sums = Isa::add_products(sums, totals(partial[t]), scales * tokens[t].scales[segment]);
        } else {
          sums += totals(partial[t]) - (kRaisesWeights<Operands> ? tokens[t].excess : 0);
        }
        store_at(place, sums);
      }
    }
  }
};

}  // namespace octavo::cpu

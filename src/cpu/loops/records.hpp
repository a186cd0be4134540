// The inner loops for weights in records, of any format and by any type of token.
//
// Each word of a vector belongs to one channel, and a token's word is repeated across it. Groups
// may be only 16 values wide, and this way each costs one more FMA, with no sum across a vector.
// Scales multiply the sums and not the weights, so no weight is rounded.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/decoders/decoder.hpp"
#include "cpu/kernels.hpp"
#include "cpu/loops/vectors.hpp"

namespace octavo::cpu {

template <class Isa, class Operands>
class RecordLoops {
  using Value = Operands::Value;
  using Bytes = Isa::Bytes;
  using Floats = Isa::Floats;
  using Ints = Isa::Ints;

  static constexpr int kWords = sizeof(Bytes) / 4;

 public:
  static constexpr int kChannels = kRecordVectors * kWords;

  /// A few tokens decode the weights in registers. More share a copy in L1, and get the same bits.
  template <class Codes>
  [[gnu::flatten]] static void multiply(const RecordStrip& strip) {
    const ChannelWords& words = *strip.weights;
    const Rows upcoming = strip.upcoming;
    const Rows next = strip.next;
    const int log_group_slices = strip.log_group_slices;
    const auto decode = [&](std::size_t slice, std::size_t quad, int part, std::size_t vector) {
      if (part == 0 && vector == 0 && quad < kRecordRows) {
        prefetch_weights(upcoming.row(static_cast<int>(quad)) + slice * kLineBytes);
      }
      // Otherwise the reader spends much of its time waiting for L2.
      if (part == 1 && quad < 2 && vector < kRecordRows) {
        __builtin_prefetch(next.row(static_cast<int>(vector)) + (2 * slice + quad) * kLineBytes);
      }
      const auto codes =
          load_as<Ints>(&words.codes[(slice / 2 * 4 + quad) * kChannels + vector * kWords]);
      const auto zeros =
          load_as<Bytes>(&words.zeros[(slice >> log_group_slices) * kChannels + vector * kWords]);
      return Decoder<Codes>::template operand<Isa, Operands>(
          Bytes(codes >> static_cast<int>(slice % 2 * 4)), zeros, part);
    };
    if (strip.token_count <= kFewTokens) {
      in_batches<kFewTokens>(strip.token_count, [&](int token, auto size) {
        multiply_batch<size, kRecordVectors>(strip, token, 0, decode);
      });
      return;
    }
    for (int vector = 0; vector < kRecordVectors; vector += kCopyVectors) {
      Copy copy;
      for (int i = 0; i < 4 * strip.slices; ++i) {
        unrolled<kParts, kCopyVectors>(
            [&](int part, int v) { copy[i][part][v] = decode(i / 4, i % 4, part, vector + v); });
      }
      multiply_copy(strip, vector, copy);
    }
  }

 private:
  static constexpr std::size_t kRecordRows = kChannels / records::kRows;
  static constexpr int kFewTokens = 3;
  /// Twelve sums hide the latency of products. With their totals, they fill AVX-512's registers.
  static constexpr int kCopyTokens = 6;
  static constexpr int kCopyVectors = 2;
  /// The operands that a word's four codes of a slice make.
  static constexpr int kParts = sizeof(Value);

  template <int kRows, int kCols, class T = Floats>
  using Grid = std::array<std::array<T, kCols>, kRows>;
  using Copy = std::array<Grid<kParts, kCopyVectors, Bytes>, std::size_t{4} * kRecordSlices>;

  template <int kRows, int kCols>
  static void unrolled(auto visit) {
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kCols; ++i) visit(i / kCols, i % kCols);
  }

  /// Not inlined, so that the formats share it.
  [[gnu::flatten, gnu::noinline]] static void multiply_copy(const RecordStrip& strip, int vector,
                                                            const Copy& copy) {
    const auto load = [&](std::size_t slice, std::size_t quad, int part, int v) {
      return copy[4 * slice + quad][part][v];
    };
    in_batches<kCopyTokens>(strip.token_count, [&](int token, auto size) {
      multiply_batch<size, kCopyVectors>(strip, token, vector, load);
    });
  }

  template <int kTokens, int kVectors>
  static void add_slice(Grid<kTokens, kVectors>& sums, const std::byte* tokens, std::size_t slice,
                        const auto& operand) {
    const auto token = [&](int t, std::size_t col) {
      return tokens + t * sizeof(TokenSpan) + (slice * kSliceCols + col) * sizeof(Value);
    };
    if constexpr (kTokens == kCopyTokens) {
      static_assert(kTokens < kSpareSpans);
      for (int t = 0; t < kTokens; ++t) __builtin_prefetch(token(kTokens + t, 0));
    }
    const auto add_quad = [&](std::size_t quad) {
#pragma GCC unroll 4
      for (int part = 0; part < kParts; ++part) {
        std::array<Bytes, kVectors> w;
        unrolled<1, kVectors>([&](int, int v) { w[v] = operand(slice, quad, part, v); });
        unrolled<kTokens, kVectors>([&](int t, int v) {
          const auto x = load_as<std::int32_t>(
              token(t, 2 * quad + static_cast<std::size_t>(part % 2 * 8 + part / 2)));
          sums[t][v] = Operands::add_products(sums[t][v], w[v], Bytes(broadcast<Ints>(x)));
        });
      }
    };
    // With more sums, unrolling makes GCC spill some.
    if constexpr (kTokens == 1) {
#pragma GCC unroll 4
      for (std::size_t quad = 0; quad < 4; ++quad) add_quad(quad);
    } else {
#pragma GCC unroll 1
      for (std::size_t quad = 0; quad < 4; ++quad) add_quad(quad);
    }
  }

  template <int kTokens, int kVectors>
  static void multiply_batch(const RecordStrip& strip, int token, int vector, const auto& operand) {
    const std::byte* const tokens = &strip.tokens[token].values[strip.first_col * sizeof(Value)];
    const int channel = vector * kWords;
    const float* scales = &strip.weights->scales[channel];
    const auto place = [out = strip.sums + channel, stride = strip.sums_stride, token](
                           int t, std::ptrdiff_t v) {
      return out + (token + t) * stride + v * kWords;
    };
    Grid<kTokens, kVectors> totals;
    unrolled<kTokens, kVectors>([&](int t, int v) {
      totals[t][v] = Floats{};
      __builtin_prefetch(place(t, v));
    });
    int slice = 0;
    do {
      Grid<kTokens, kVectors> sums;
      unrolled<kTokens, kVectors>([&](int t, int v) { sums[t][v] = Floats{}; });
      const int end = std::min(slice + (1 << strip.log_group_slices), strip.slices);
      do {
        add_slice<kTokens, kVectors>(sums, tokens, slice, operand);
      } while (++slice < end);
      unrolled<kTokens, kVectors>([&](int t, int v) {
        totals[t][v] = Isa::add_products(totals[t][v], sums[t][v],
                                         load_as<Floats>(scales + std::ptrdiff_t{v} * kWords));
      });
      scales += kChannels;
    } while (slice < strip.slices);
    unrolled<kTokens, kVectors>(
        [&](int t, int v) { store_at(place(t, v), load_as<Floats>(place(t, v)) + totals[t][v]); });
  }
};

}  // namespace octavo::cpu

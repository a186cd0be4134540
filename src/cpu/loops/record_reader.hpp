// Rearranges records, so that a vector has a word for each channel.
//
// All that a record holds is laid out pair by pair. So codes, scales and zeros take the same
// transposition, of elements that are two words wide.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu/kernels.hpp"
#include "cpu/loops/vectors.hpp"
#include "format/records.hpp"
#include "numeric/minifloat.hpp"

namespace octavo::cpu {

template <class Isa>
class RecordReader {
 public:
  [[gnu::flatten]] static void read(const StoredStrip& strip, ChannelWords& out) {
    switch (strip.layout.groups()) {
      case 1: read_groups<1>(strip, out); break;
      case 2: read_groups<2>(strip, out); break;
      case 4: read_groups<4>(strip, out); break;
      default: read_groups<kRecordSlices>(strip, out); break;
    }
    read_codes(strip, out);
  }

 private:
  using Floats = Isa::Floats;
  using Ints = Isa::Ints;
  using Pairs = Vector<std::uint64_t, sizeof(Ints)>;

  static constexpr int kWords = sizeof(Ints) / 4;
  static constexpr int kPairs = kWords / 2;
  static constexpr int kChannels = kRecordVectors * kWords;

  /// The record that one of the strip's vectors comes from, and its first pair there.
  static int row_of(int vector) { return vector * kPairs / records::kPairs; }
  static int pair_of(int vector) { return vector * kPairs % records::kPairs; }

  /// `load(i)` is vector `i` of a matrix whose elements are `kWidth` pairs. This gives its columns.
  template <int kCols, int kWidth = 1>
  static std::array<Pairs, kCols> columns_of(auto load) {
    constexpr auto kEven = [](int i) { return i + i / kWidth * kWidth; };
    constexpr auto kOdd = [](int i) { return i + i / kWidth * kWidth + kWidth; };
    std::array<Pairs, kCols> vectors;
#pragma GCC unroll 8
    for (int i = 0; i < kCols; ++i) vectors[i] = Pairs(load(i));
#pragma GCC unroll 4
    for (int parted = 1; parted < kCols; parted *= 2) {
      const auto old = vectors;
#pragma GCC unroll 4
      for (int i = 0; i < kCols / 2; ++i) {
        vectors[i] = shuffle<kEven>(old[2 * i], old[2 * i + 1]);
        vectors[kCols / 2 + i] = shuffle<kOdd>(old[2 * i], old[2 * i + 1]);
      }
    }
    return vectors;
  }

  /// Transposes what lies pair by pair from `offset`, `kBytes` for each of a pair's groups.
  template <int kGroups, int kBytes>
  static void transpose_groups(const Rows records, int offset, auto* out, auto widen) {
#pragma GCC unroll 1
    for (int vector = 0; vector < kRecordVectors; ++vector, out += kWords) {
      const std::uint8_t* const first =
          records.row(row_of(vector)) + offset + std::ptrdiff_t{pair_of(vector)} * kGroups * kBytes;
      const auto groups =
          columns_of<kGroups>([&](std::ptrdiff_t i) { return widen(first + i * kPairs * kBytes); });
#pragma GCC unroll 8
      for (int i = 0; i < kGroups; ++i) store_at(out + i * kChannels, groups[i]);
    }
  }

  template <int kGroups>
  static void read_groups(const StoredStrip& strip, ChannelWords& out) {
    const records::Layout& layout = strip.layout;
    for (int row = 0; row < kChannels / records::kRows; ++row) {
      for (int byte = 0; byte < layout.group_bytes; byte += kLineBytes) {
        prefetch_weights(strip.upcoming.row(row) + std::ptrdiff_t{2} * records::kHalfBytes + byte);
      }
    }
    const auto read_scales = [&]<class Code>(Code, float unit, auto widen) {
      transpose_groups<kGroups, 2 * sizeof(Code)>(
          strip.records, records::kHalfBytes, out.scales.data(), [=](const std::uint8_t* at) {
            return Floats(widen(reinterpret_cast<const Code*>(at))) * unit;
          });
    };
    const float unit = records::power_of_two(-records::top_exponent(layout.scale_type));
    if (layout.scale_type == DType::bf16) {
      read_scales(Bf16::Code{}, unit, [](auto* at) { return Isa::widen(Bf16{}, at); });
    } else if (layout.scale_type == DType::fp16) {
      read_scales(Fp16::Code{}, unit, [](auto* at) { return Isa::widen(Fp16{}, at); });
    } else if (layout.scale_type == DType::fp32) {
      read_scales(float{}, unit, [](auto* at) { return load_as<Floats>(at); });
    } else if constexpr (kGroups == kRecordSlices) {
      // With no sign or NaN, FP8's bits are those of 2^-8 times as much in fp16.
      read_scales(Fp8::Code{}, unit * 0x1p8F, [](auto* at) {
        const auto halves = Isa::widen_to_halves(at) << 7;
        return Isa::widen(Fp16{}, reinterpret_cast<const Fp16::Code*>(&halves));
      });
    } else if constexpr (kGroups == 4) {
      read_scales(std::uint8_t{}, unit,
                  [](auto* at) { return Isa::widen(at) << kFp32MantissaBits; });
    }
    if (!layout.has_zeros) return;
    // This reads on into the record's second half.
    transpose_groups<kGroups, 1>(strip.records, records::kHalfBytes + layout.zeros_at(0, 0),
                                 out.zeros.data(), [](const std::uint8_t* at) {
                                   constexpr auto kByTurns = [](int i) {
                                     return i % 2 * kWords + i / 2;
                                   };
                                   const Ints both = Isa::widen(at);
                                   return (shuffle<kByTurns>(both, both >> 4) & 0xF) * 0x0101'0101;
                                 });
  }

  static void read_codes(const StoredStrip& strip, ChannelWords& out) {
    constexpr int kPairBytes = records::kHalfBytes / records::kPairs;
    constexpr int kPairVectors = kPairBytes / sizeof(Pairs);
    const Rows records = strip.records;
    const Rows upcoming = strip.upcoming;
    const int half_stride = strip.layout.word_at(0, 0, 2);
#pragma GCC unroll 1
    for (int vector = 0; vector < kRecordVectors; ++vector) {
      const int pair_at = pair_of(vector) * kPairBytes;
      const std::uint8_t* codes = records.row(row_of(vector)) + pair_at;
      const std::uint8_t* const ahead =
          upcoming.row(row_of(vector)) + records::kHalfBytes + pair_at;
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half, codes += half_stride) {
        // Parting the steps first leaves whole lanes to move, which costs less.
        std::array<std::array<Pairs, 2>, 4> steps;
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          if (i % kPairVectors == 0) prefetch_weights(ahead + (4 * half + i) * sizeof(Pairs));
          const std::uint8_t* const at =
              codes + (i + i / kPairVectors * kPairVectors) * sizeof(Pairs);
          steps[i] = interleave(load_as<Pairs>(at), load_as<Pairs>(at + kPairBytes));
        }
#pragma GCC unroll 2
        for (int step = 0; step < 2; ++step) {
          const auto quads = columns_of<4, 2>([&](int i) { return steps[i][step]; });
#pragma GCC unroll 4
          for (int quad = 0; quad < 4; ++quad) {
            store_at(&out.codes[(8 * half + 4 * step + quad) * kChannels + vector * kWords],
                     quads[quad]);
          }
        }
      }
    }
  }
};

}  // namespace octavo::cpu

// The decoders from records to MMAs' operands, run on the host.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <set>
#include <typeindex>
#include <vector>

#include "format/table.hpp"
#include "four_bit.hpp"

namespace octavo::test {
namespace {

constexpr int kLanes = 32;

/// A weight's rows and columns, with all the padding of its records.
using Decoded = std::vector<std::vector<double>>;

/// One lane's share of a record, placed as PTX defines the A operand of `mma.m16n8k16`.
template <DType kType, class Decoder>
void decode_lane(const Decoder& decoder, const std::uint8_t* record, int group_bytes, int lane,
                 auto put) {
  for (int step = 0; step < 4; ++step) {
    std::array<std::uint32_t, 2> words{};
    const int place = step / 2 * (records::kHalfBytes + group_bytes) + lane * 16 + step % 2 * 8;
    std::memcpy(words.data(), record + place, sizeof words);
    records::StepOperands operands{};
    Decoder::decode(words[0], words[1], decoder.read(record + records::kHalfBytes, step), operands);
    for (int i = 0; i < 16; ++i) {
      const int mma = i / 8;
      const int reg = i / 2 % 4;
      put(lane / 4 + reg % 2 * 8, step * 32 + mma * 16 + reg / 2 * 8 + lane % 4 * 2 + i % 2,
          double{Pairs<kType>::value(operands[mma][reg], i % 2)} * Decoder::kUnit);
    }
  }
}

/// The same for FP8 operands, as in `wgmma.m64nNk32`.
template <class Decoder>
void decode_lane_to_fp8(const std::uint8_t* record, const records::Layout& layout, int lane,
                        auto put) {
  const int pair = lane / 4;
  const int quad = lane % 4;
  const auto groups = Decoder(layout, pair).read(record + records::kHalfBytes);
  const auto [first, second] = Decoder::scales(groups);
  for (int step = 0; step < 4; ++step) {
    const auto word = [&](int row) {
      std::array<std::uint32_t, 2> words{};
      for (int i = 0; i < 2; ++i) {
        std::memcpy(&words.at(i),
                    record + layout.word_at(row, records::first_source(quad) + i, step), 4);
      }
      return permute(words[0], words[1], records::gathering(quad));
    };
    records::ByteOperand operand{};
    Decoder::decode(word(pair), word(pair + 8), groups, step, operand);
    for (int i = 0; i < 16; ++i) {
      const int reg = i / 4;
      put(pair + reg % 2 * 8, step * 32 + reg / 2 * 16 + quad * 4 + i % 4,
          double{Fp8::decode(operand[reg] >> i % 4 * 8 & 0xFF)} * (reg % 2 == 0 ? first : second));
    }
  }
}

class FourBitDecoder : public FourBitArena {
 protected:
  /// Each place of a record gets all 16 codes, in as many records. If there are two groups or more,
  /// each place of a lane's registers gets them with all 16 zeros.
  Stored every_code(const FourBitFormat& format, std::int64_t rows = 256) {
    const Stored stored = random_weights(format, rows, 256);
    fill_bits(stored.codes, [&](int n, int byte) {
      const std::uint32_t first = bits_at(stored.codes, n % 16, byte);
      return (first + n / 16) % 16 + (first / 16 + n / 16) % 16 * 16;
    });
    fill_bits(stored.zeros, [](int n, int group) { return 2 * n + n / 8 % 2 * 5 + group; });
    return stored;
  }

  /// Each weight is within so many roundings, unless it is far under the channel's largest scale.
  /// `roundings(type)` counts them for operands of that type.
  void expect_values(const Stored& stored, auto roundings) {
    SCOPED_TRACE(label_of(stored.format));
    const Weights weights = repacked(stored).parts();
    expect_near(decode<DType::bf16>(weights), stored, roundings(DType::bf16) * 0x1p-8, 0x1p-125);
    expect_near(decode<DType::fp16>(weights), stored, roundings(DType::fp16) * 0x1p-11, 0x1p-25);
  }

  void expect_exact(const Stored& stored) {
    expect_values(stored, [](DType) { return 0; });
  }

  void expect_exact_in_fp8(const Stored& stored) {
    SCOPED_TRACE(label_of(stored.format));
    expect_near(decode<DType::fp8>(repacked(stored).parts()), stored, 0, 0);
  }

  std::size_t decoders_used() const { return decoders_.size(); }

 private:
  template <class Codes, DType kType>
  void decode_as(const std::uint8_t* record, const records::Layout& layout, int lane, auto put) {
    if constexpr (kType == DType::fp8) {
      decode_lane_to_fp8<typename Codes::Fp8Decoder>(record, layout, lane, put);
    } else {
      Codes::template with_decoder<kType>(layout, lane / 4, [&](const auto& decoder) {
        decoders_.emplace(typeid(decoder));
        decode_lane<kType>(decoder, record, layout.group_bytes, lane, put);
      });
    }
  }

  template <DType kType>
  Decoded decode(const Weights& weights) {
    const records::Layout layout = records::layout_of(weights);
    const std::int64_t across = weights.codes.cols / layout.bytes();
    Decoded decoded(weights.codes.rows * 16, std::vector<double>(across * 128, NAN));
    for (int i = 0; i < weights.codes.rows * across * kLanes; ++i) {
      const int lane = i % kLanes;
      const std::int64_t down = i / kLanes / across;
      const std::int64_t along = i / kLanes % across;
      const auto put = [&](int row, int col, double value) {
        const std::int64_t n = down * 16 + row;
        const double scale = n < weights.rows ? reference::load(weights.scales, n, 0) : 1;
        decoded[n][along * 128 + col] = value * scale;
      };
      const auto* record = element<std::uint8_t>(weights.codes, down, along * layout.bytes());
      if (weights.format == Format::uint4) {
        decode_as<format::Uint4Codes, kType>(record, layout, lane, put);
      } else {
        decode_as<format::E2m1Codes, kType>(record, layout, lane, put);
      }
    }
    return decoded;
  }

  /// Padding meets inputs of zero, and so need only be finite.
  static void expect_near(const Decoded& decoded, const Stored& stored, double tolerance,
                          double underflow) {
    for (int n = 0; n < std::ssize(decoded); ++n) {
      ASSERT_TRUE(std::ranges::all_of(decoded[n], [](double each) { return std::isfinite(each); }))
          << "in channel " << n;
      if (n >= stored.codes.rows) continue;
      double largest = 0;
      for (int group = 0; group < stored.scales.cols; ++group) {
        largest = std::max(largest, std::abs(stored.scale(n, group)));
      }
      for (int k = 0; k < stored.cols; ++k) {
        const double want = stored.value(n, k);
        const double least = want == 0 ? 0 : largest * underflow;
        const bool is_tiny = std::abs(want) < least * 0x1p12;
        ASSERT_NEAR(decoded[n][k], want, std::abs(want) * tolerance + (is_tiny ? least : 0))
            << "at " << n << ", " << k << ", with an underflow of " << underflow;
      }
    }
  }

  std::set<std::type_index> decoders_;
};

/// A scale of another type is first rounded to that of the operands.
auto roundings_for(const FourBitFormat& format) {
  return [=](DType operands) { return operands == format.scale_type ? 1 : 2; };
}

TEST_P(FourBitDecoder, IsExactForEveryCodeAndZeroWithPowersOfTwo) {
  for (const FourBitFormat& format : with_fp4(int4_formats({16, 32, 128}))) {
    expect_exact(every_code(format));
  }
  EXPECT_EQ(decoders_used(), 2U * (4 + 2)) << "each case of INT4, MXFP4 and NVFP4, for two types";
}

TEST_P(FourBitDecoder, RoundsOnlyTheScaleAndTheProductOfInt4) {
  for (const FourBitFormat& format : int4_formats({16, 64})) {
    const Stored stored = every_code(format);
    stored.fill_scales([&] { return random_float(4); });
    expect_values(stored, roundings_for(format));
  }
}

TEST_P(FourBitDecoder, TakesInt4ScalesOfAnySize) {
  for (const FourBitFormat& format : int4_formats({16, 32})) {
    // From subnormal to huge: first with a size for each channel, and then mixed in every channel.
    const bool is_narrow = format.scale_type == DType::fp16;
    const int least = is_narrow ? -24 : -133;
    const int most = is_narrow ? 15 : 126;
    const Stored stored = random_weights(format, most - least + 1, 128);
    for (const bool is_mixed : {false, true}) {
      int count = 0;
      stored.fill_scales([&] {
        const auto row = is_mixed ? random() % stored.scales.rows : count++ / stored.scales.cols;
        return std::ldexp(random_float(0.9F), least + static_cast<int>(row));
      });
      expect_values(stored, roundings_for(format));
    }
  }
}

TEST_P(FourBitDecoder, IsExactForEveryCodeWithEveryScaleOfEightBits) {
  for (const FourBitFormat& format : with_fp4({})) {
    const int valid = format.scale_type == DType::e8m0 ? 255 : 127;
    const Stored stored = random_weights(format, valid, 256);
    fill_bits(stored.codes, [](int n, int byte) { return (n + byte) % 8 * 0x22 + 0x10; });
    fill_bits(stored.global_scales, [&](int, int) { return to_bits(random_float(20)); });
    // A channel's scales are all one byte, then its near neighbours, and then from the whole range.
    for (const int stride : {0, 1, 3, 37}) {
      fill_bits(stored.scales, [&](int n, int group) { return (n + group * stride) % valid; });
      expect_exact(stored);
    }
  }
}

TEST_P(FourBitDecoder, FindsEachGroupInRaggedWeights) {
  for (const FourBitFormat& format : with_fp4(int4_formats({16, 48, 96, 192, 256, 384, 401}))) {
    expect_exact(random_weights(format, 19, 401));
  }
}

TEST_P(FourBitDecoder, RoundsNothingOfInt4InFp8) {
  for (const FourBitFormat& format : int4_formats({128, 256})) {
    const Stored stored = every_code(format);
    stored.fill_scales([&] { return random_float(8); });
    expect_exact_in_fp8(stored);
  }
}

TEST_P(FourBitDecoder, RoundsNothingOfMxfp4InFp8IfItsScalesAreClose) {
  const Stored stored = every_code(FourBitFormat::mxfp4());
  for (const int least : {0, 100, 230}) {
    // Each record has a base of its own.
    fill_bits(stored.scales,
              [&](int, int group) { return least + group / 4 * 13 + random() % 12; });
    expect_exact_in_fp8(stored);
  }
  fill_bits(stored.scales, [](int n, int group) { return group % 4 == 1 ? n % 200 : 200; });
  fill_bits(stored.codes,
            [&](int, int byte) { return random() & (byte / 16 % 4 == 1 ? 0x88 : 0xFF); });
  expect_exact_in_fp8(stored);  // Groups of zeros may be far off.
}

INSTANTIATE_TEST_SUITE_P(Host, FourBitDecoder, testing::Values(DeviceKind::cpu));

}  // namespace
}  // namespace octavo::test

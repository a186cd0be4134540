// The public C++ API for INT4, MXFP4 and NVFP4 weights, on each device.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "four_bit.hpp"
#include "octavo/octavo.hpp"

namespace octavo::test {
namespace {

using reference::load;
using reference::store;

constexpr auto kAsymmetric = FourBitFormat::int4(32, DType::fp16, true);
constexpr auto kSymmetric = FourBitFormat::int4(128, DType::bf16, false);
constexpr double kBound = 0x1p-7;  // Of the sum of the terms' sizes.

auto refused(const char* message) {
  return testing::ThrowsMessage<InvalidArgument>(testing::StartsWith(message));
}

/// `mask(col)` has the bits that `want` contributes. The others must be zero.
void expect_bits(const Matrix& got, const Matrix& want, auto mask) {
  for (int row = 0; row < want.rows; ++row) {
    for (int col = 0; col < want.cols; ++col) {
      ASSERT_EQ(bits_at(got, row, col), bits_at(want, row, col) & mask(col))
          << "in " << name_of(want.dtype) << " at " << row << ", " << col;
    }
  }
}

void expect_bits(const Matrix& got, const Matrix& want) {
  expect_bits(got, want, [](int) { return ~0U; });
}

bool is_untouched(const Matrix& matrix) {
  const std::span bytes(static_cast<const std::byte*>(matrix.data),
                        matrix.rows * matrix.cols * size_of(matrix.dtype));
  return std::ranges::count(bytes, kPoison) == std::ssize(bytes);
}

class FourBitApi : public FourBitArena {
 protected:
  void expect_round_trips(std::int64_t n, std::int64_t k, bool is_strided) {
    for (const FourBitFormat& format :
         with_fp4(int4_formats({16, 32, 48, 64, 128, 160, 256, k, kMaxExtent}))) {
      SCOPED_TRACE(testing::Message() << n << " x " << k << ", " << label_of(format));
      const Stored stored = random_weights(format, n, k, is_strided);
      fill_bits(stored.scales, [&](int row, int) { return any_scale(format.scale_type, row); });
      fill_bits(stored.global_scales, [&](int row, int) { return any_scale(DType::fp32, row); });
      const Stored back = blank(format, n, k, is_strided);
      unpack(repacked(stored), back, context());
      synchronize();
      expect_bits(back.codes, stored.codes, [&](int col) { return 2 * col + 1 < k ? 0xFF : 0xF; });
      expect_bits(back.scales, stored.scales);
      expect_bits(back.zeros, stored.zeros, [](int) { return 0xF; });
      expect_bits(back.global_scales, stored.global_scales);
    }
  }

  /// Every block has a 7, so that these are exact in FP8 too.
  Matrix integers(DType dtype, std::int64_t rows, std::int64_t cols) {
    const Matrix result = matrix(dtype, rows, cols);
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < cols; ++col) {
        store(result, row, col, col % 32 == 0 ? 7 : static_cast<float>(random() % 15) - 7);
      }
    }
    return result;
  }

  Matrix product(const Matrix& x, const Weight& weight, const MatmulOptions& options = {}) {
    const Matrix out = matrix(DType::fp32, x.rows, weight.parts().rows);
    const auto workspace = take(linear_workspace_bytes(x, weight, options), 1);
    linear(x, weight, out, workspace, options, context());
    synchronize();
    return out;
  }

  /// Channels whose weights are not finite must give NaN.
  static void expect_product(const Matrix& out, const Matrix& x, const Stored& w,
                             double bound = 0) {
    for (int m = 0; m < out.rows; ++m) {
      for (int n = 0; n < out.cols; ++n) {
        double sum = 0;
        double size = 0;
        for (int k = 0; k < x.cols; ++k) {
          const double term = load(x, m, k) * w.value(n, k);
          sum += term;
          size += std::abs(term);
        }
        if (std::isnan(sum) && std::isnan(load(out, m, n))) continue;
        ASSERT_NEAR(load(out, m, n), sum, bound * size) << "at " << m << ", " << n;
      }
    }
  }

  void expect_exact_products(DType inputs, std::int64_t m, std::int64_t n, std::int64_t k) {
    const Matrix x = integers(inputs, m, k);
    for (const FourBitFormat& format : with_fp4(int4_formats({16, 32, 64, 96, 128, 256, k}))) {
      SCOPED_TRACE(testing::Message() << name_of(inputs) << " by " << label_of(format));
      const Stored stored = random_weights(format, n, k);
      expect_product(product(x, repacked(stored)), x, stored);
    }
  }

 private:
  /// The bits of a valid one.
  std::uint32_t any_scale(DType type, int row) {
    if (type == DType::fp8) return random() % 127;
    if (type == DType::e8m0) return any_size(1, 255, row);
    if (type == DType::fp32) return random() % 2 << 31 | any_size(1U << 23, 255, row);
    const std::uint32_t sign = random() % 2 << 15;
    return sign | (type == DType::fp16 ? any_size(1U << 10, 31, row) : any_size(1U << 7, 255, row));
  }

  /// Rows take turns: any size, subnormal or nearly so, huge, and zero.
  std::uint32_t any_size(std::uint32_t binade, std::uint32_t exponents, int row) {
    const std::uint32_t end = binade * exponents;
    const std::array sizes = {random() % end, random() % (2 * binade),
                              end - 1 - random() % (2 * binade), 0U};
    return sizes.at(row % sizes.size());
  }
};

TEST_P(FourBitApi, WholeRecordsUnpackToTheSameBits) { expect_round_trips(32, 256, false); }

TEST_P(FourBitApi, RaggedWeightsUnpackToTheSameBits) { expect_round_trips(19, 401, false); }

TEST_P(FourBitApi, StridedWeightsUnpackToTheSameBits) { expect_round_trips(21, 270, true); }

TEST_P(FourBitApi, TinyWeightsUnpackToTheSameBits) {
  expect_round_trips(1, 1, false);
  expect_round_trips(5, 17, true);
}

TEST_P(FourBitApi, RepackingWritesEveryByteAsTheCpuDoes) {
  for (const FourBitFormat& format : with_fp4(int4_formats({16, 64, 128}))) {
    SCOPED_TRACE(label_of(format));
    const Stored stored = random_weights(format, 19, 141);
    stored.fill_scales([&] { return random_float(8); });
    const Repacked poisoned = room_for(format, 19, 141);
    const Repacked zeroed = room_for(format, 19, 141);
    fill_bits(zeroed.records, [](int, int) { return 0; });
    repack(format, 141, stored, poisoned, context());
    repack(format, 141, stored, zeroed);
    synchronize();
    expect_bits(poisoned.records, zeroed.records);
    expect_bits(poisoned.channel_scales, zeroed.channel_scales);
  }
}

TEST_P(FourBitApi, OneRowOfIntegersIsExact) { expect_exact_products(DType::bf16, 1, 72, 400); }

TEST_P(FourBitApi, SeveralRowsOfIntegersAreExact) {
  expect_exact_products(DType::fp16, 9, 35, 328);
}

TEST_P(FourBitApi, InputsThatTensorCoresCannotReadAreExact) {
  expect_exact_products(DType::bf16, 3, 19, 101);
  expect_exact_products(DType::fp32, 2, 19, 136);
}

TEST_P(FourBitApi, AnyScalesAreWithinTheBound) {
  for (const FourBitFormat& format : with_fp4(int4_formats({16, 128}))) {
    SCOPED_TRACE(label_of(format));
    const Stored stored = random_weights(format, 24, 264);
    stored.fill_scales([&] { return random_float(6) / 8; });
    fill_bits(stored.global_scales, [&](int, int) { return to_bits(random_float(20)); });
    const Weight weight = repacked(stored);
    for (const DType inputs : {DType::bf16, DType::fp16}) {
      const Matrix x = integers(inputs, 3, 264);
      expect_product(product(x, weight), x, stored, kBound);
    }
  }
}

TEST_P(FourBitApi, Fp8InputsAreWithinTheBound) {
  const Matrix x = integers(DType::bf16, 130, 272);
  FourBitFormat close = FourBitFormat::mxfp4();
  close.has_close_scales = true;
  for (const FourBitFormat& format : with_fp4({kSymmetric, kAsymmetric, close})) {
    SCOPED_TRACE(label_of(format));
    const Stored stored = random_weights(format, 24, 272);
    const Matrix out = product(x, repacked(stored), {.input_format = InputFormat::fp8});
    expect_product(out, x, stored, kBound / 2);
  }
}

TEST_P(FourBitApi, InputsStayAsTheyAreByDefault) {
  const Matrix x = integers(DType::bf16, 2, 128);
  const Weight weight = repacked(random_weights(kSymmetric, 16, 128));
  EXPECT_EQ(linear_workspace_bytes(x, weight), 0U);
  EXPECT_THAT(explain_linear(x, weight, matrix(DType::fp32, 2, 16), {}, context()),
              testing::HasSubstr("inputs=bf16"));
}

TEST_P(FourBitApi, AnInvalidScaleOfEightBitsSpoilsOnlyItsChannel) {
  const Matrix x = integers(DType::bf16, 2, 256);
  for (const auto& [format, byte] : {std::pair{FourBitFormat::mxfp4(), 0xFF},
                                     {FourBitFormat::nvfp4(), 0x7F},
                                     {FourBitFormat::nvfp4(), 0xB8}}) {
    const Stored stored = random_weights(format, 24, 256);
    auto* scale = element<std::uint8_t>(stored.scales, 3, 5);
    *scale = byte;
    const Matrix out = product(x, repacked(stored));
    *scale = 0xFF;  // NaN in both types.
    expect_product(out, x, stored);
  }
}

TEST_P(FourBitApi, EmptyWeightsWork) {
  for (const FourBitFormat& format : with_fp4({kAsymmetric})) {
    for (const auto& [n, k] : {std::pair{0, 128}, {5, 0}}) {
      SCOPED_TRACE(testing::Message() << n << " x " << k << ", " << label_of(format));
      const Stored stored = random_weights(format, n, k);
      const Weight weight = repacked(stored);
      const Matrix x = integers(DType::bf16, 2, k);
      expect_product(product(x, weight), x, stored);
      unpack(weight, blank(format, n, k), context());
    }
  }
}

TEST_P(FourBitApi, EachExpertMultipliesItsOwnRows) {
  constexpr int kN = 24;
  constexpr int kK = 200;
  static constexpr std::array kOffsets = {0, 3, 3, 21};  // The last row belongs to no expert.
  constexpr std::int64_t kExperts = kOffsets.size() - 1;
  const Matrix offsets = matrix(DType::int32, 1, kOffsets.size());
  fill_bits(offsets, [](int, int i) { return kOffsets.at(i); });
  for (const FourBitFormat& format : with_fp4({kSymmetric, kAsymmetric})) {
    const Repacked all = room_for(format, kExperts * round_up(kN, 16), kK);
    const std::int64_t strips = all.records.rows / kExperts;
    std::vector<Stored> experts;
    std::vector<Weight> weights;
    for (std::int64_t e = 0; e < kExperts; ++e) {
      const Repacked out{slice_rows(all.records, e * strips, strips),
                         slice_rows(all.channel_scales, e * kN, kN)};
      experts.push_back(random_weights(format, kN, kK));
      weights.push_back(repack(format, kK, experts.back(), out, context()));
    }
    const Weight stack = weights[0].stacked(kExperts, strips * all.records.row_stride, kN);
    for (const DType inputs : {DType::bf16, DType::fp16}) {
      SCOPED_TRACE(testing::Message() << name_of(inputs) << " by " << label_of(format));
      const Matrix x = integers(inputs, kOffsets.back() + 1, kK);
      const Matrix out = matrix(DType::fp32, x.rows, kN);
      const auto workspace = take(grouped_matmul_workspace_bytes(x, stack, {}, context()), 1);
      grouped_matmul(x, stack, Groups::offsets(offsets), out, workspace, {}, context());
      synchronize();
      for (int e = 0; e < kExperts; ++e) {
        const int count = kOffsets.at(e + 1) - kOffsets.at(e);
        expect_product(slice_rows(out, kOffsets.at(e), count), slice_rows(x, kOffsets.at(e), count),
                       experts[e]);
      }
      EXPECT_TRUE(is_untouched(slice_rows(out, kOffsets.back(), 1)));
    }
  }
}

TEST(FourBitFormat, ImpossibleOnesAreRefused) {
  const auto shapes = [](const FourBitFormat& format, std::int64_t n = 16, std::int64_t k = 256) {
    return [=] { repacked_shapes(format, n, k); };
  };
  for (const std::int64_t group_size : {-16, 0, 8, 100}) {
    EXPECT_THAT(shapes({group_size}), refused("group_size: expected a multiple of 16 or all of K"));
  }
  EXPECT_THAT(shapes({16, DType::e8m0}), refused("group_size: expected 32 for MXFP4, got 16"));
  EXPECT_THAT(shapes({32, DType::fp8}), refused("group_size: expected 16 for NVFP4, got 32"));
  EXPECT_THAT(shapes({32, DType::e8m0, true}), refused("zeros: expected none for MXFP4"));
  EXPECT_THAT(shapes({32, DType::int8}), refused("scales: expected"));
  EXPECT_THAT(shapes({32, DType::int32}), refused("scales: expected"));
  EXPECT_THAT(shapes(kSymmetric, -1), refused("shape: expected"));
  EXPECT_THAT(shapes(kSymmetric, 16, kMaxExtent), refused("shape: expected"));
}

TEST_P(FourBitApi, RepackRefusesBadArgumentsBeforeWriting) {
  const Stored stored = random_weights(kAsymmetric, 24, 256);
  const Repacked out = room_for(kAsymmetric, 24, 256);
  const auto from = [&](const FourBit& parts, const FourBitFormat& format = kAsymmetric) {
    return [=, room = format == kAsymmetric ? out : room_for(format, 24, 256)] {
      repack(format, 256, parts, room, context());
    };
  };
  const auto into = [&](const Repacked& room) {
    return [=] { repack(kAsymmetric, 256, stored, room, context()); };
  };
  const auto [codes, scales, zeros, none] = FourBit(stored);
  EXPECT_THAT(from({matrix(DType::int8, 24, 256), scales, zeros}),
              refused("codes: expected shape [24, 128], got [24, 256]"));
  EXPECT_THAT(from({matrix(DType::fp8, 24, 128), scales, zeros}),
              refused("codes: expected int8, got fp8"));
  EXPECT_THAT(from({codes, matrix(DType::bf16, 24, 8), zeros}),
              refused("scales: expected fp16, got bf16"));
  EXPECT_THAT(from({codes, matrix(DType::fp16, 8, 24), zeros}),
              refused("scales: expected shape [24, 8], got [8, 24]"));
  EXPECT_THAT(from({codes, scales}), refused("zeros: expected"));
  EXPECT_THAT(from(stored, FourBitFormat::int4(32, DType::fp16, false)),
              refused("zeros: expected none in this format"));
  EXPECT_THAT(from({codes, scales, zeros, matrix(DType::fp32, 24, 1)}),
              refused("global_scales: expected none in this format"));
  EXPECT_THAT(from({codes, matrix(DType::fp8, 24, 16)}, FourBitFormat::nvfp4()),
              refused("global_scales: expected"));
  EXPECT_THAT(from({{out.records.data, DType::int8, 24, 128}, scales, zeros}),
              refused("out.records: expected"));

  Matrix misaligned = out.records;
  misaligned.data = take(misaligned.rows * misaligned.cols, 4).data();
  EXPECT_THAT(into({misaligned, out.channel_scales}),
              refused("out.records: expected contiguous rows that start on multiples of 16"));
  EXPECT_THAT(into(room_for(kSymmetric, 24, 256)), refused("out.records: expected shape"));
  EXPECT_THAT(into({out.records, matrix(DType::bf16, 24, 1)}),
              refused("out.channel_scales: expected fp32, got bf16"));
  EXPECT_THAT(into({out.records, {out.records.data, DType::fp32, 24, 1}}),
              refused("out.records: expected"));
  synchronize();
  EXPECT_TRUE(is_untouched(out.records) && is_untouched(out.channel_scales));
}

TEST_P(FourBitApi, UnpackRefusesBadArgumentsBeforeWriting) {
  const Repacked room = room_for(kAsymmetric, 24, 256);
  const Weight weight =
      repack(kAsymmetric, 256, random_weights(kAsymmetric, 24, 256), room, context());
  const Stored out = blank(kAsymmetric, 24, 256);
  const auto call = [](const Weight& from, const FourBit& to) {
    return [=] { unpack(from, to, context()); };
  };
  EXPECT_THAT(call(Weight::fp8(quantized(24, 256, {128, 128})), out),
              refused("weight: expected INT4, MXFP4 or NVFP4, got fp8"));
  EXPECT_THAT(call(weight.stacked(2, 0, 0), out), refused("weight: expected one matrix"));
  EXPECT_THAT(call(weight, blank(kAsymmetric, 24, 128)),
              refused("codes: expected shape [24, 128]"));
  EXPECT_THAT(call(weight, {out.codes, out.scales}), refused("zeros: expected"));
  EXPECT_THAT(call(weight, {out.codes, out.scales, {out.codes.data, DType::int8, 24, 8}}),
              refused("zeros: expected"));
  EXPECT_THAT(call(weight, {{room.records.data, DType::int8, 24, 128}, out.scales, out.zeros}),
              refused("codes: expected"));
  synchronize();
  EXPECT_TRUE(is_untouched(out.codes) && is_untouched(out.scales) && is_untouched(out.zeros));
}

TEST_P(FourBitApi, ProductsRefuseBadArgumentsBeforeWriting) {
  const Repacked room = room_for(kSymmetric, 24, 256);
  const Weight weight = Weight::four_bit(kSymmetric, 256, room);
  const Matrix x = integers(DType::bf16, 4, 256);
  const Matrix out = matrix(DType::fp32, 4, 24);
  const auto layer = [&](const Weight& each, const Matrix& result) {
    return [=] { linear(x, each, result, {}, {}, context()); };
  };
  EXPECT_THAT(layer(Weight::four_bit(kSymmetric, 250, room), out),
              refused("weight: expected shape [N, 256]"));
  EXPECT_THAT(layer(Weight::four_bit(kAsymmetric, 256, room), out),
              refused("weight.records: expected shape"));
  EXPECT_THAT(layer(Weight::four_bit({100}, 256, room), out), refused("group_size: expected"));
  EXPECT_THAT(layer(weight, {room.records.data, DType::fp32, 4, 24}), refused("out: expected"));

  const Matrix counts = matrix(DType::int32, 1, 2);
  fill_bits(counts, [](int, int) { return 2; });
  const auto grouped = [&](const Weight& each) {
    return [=] { grouped_matmul(x, each, Groups::masked(counts), out, {}, {}, context()); };
  };
  EXPECT_THAT(grouped(weight), refused("b: expected a stack of experts"));
  EXPECT_THAT(grouped(weight.stacked(2, 8, 0)), refused("b.records: expected contiguous rows"));
  const Int8Rows rows{matrix(DType::int8, 4, 256), matrix(DType::fp32, 4, 1)};
  EXPECT_THAT([&] { matmul(rows, weight, out, {}, context()); }, refused("a.codes: expected"));
  synchronize();
  EXPECT_TRUE(is_untouched(out) && is_untouched(room.records));
}

INSTANTIATE_TEST_SUITE_P(Devices, FourBitApi, testing::Values(DeviceKind::cpu, DeviceKind::cuda));

}  // namespace
}  // namespace octavo::test

// The public C++ API, on each device.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <random>
#include <tuple>

#include "arena.hpp"
#include "octavo/octavo.hpp"
#include "reference/element.hpp"

namespace octavo::test {
namespace {

using reference::load;

class Api : public Arena {
 protected:
  /// Integers that FP8 holds exactly, with a 448 in every 32 columns so that every scale is 1.
  Matrix exact_values(std::int64_t rows, std::int64_t cols) {
    const Matrix values = matrix(DType::bf16, rows, cols);
    const std::int64_t marked = calls_++;  // Differs between operands, which keeps sums small.
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t col = 0; col < cols; ++col) {
        const float small = col % 32 < 2 ? 0 : static_cast<float>(random_() % 15) - 7;
        reference::store(values, row, col, col % 32 == marked % 2 ? 448 : small);
      }
    }
    return values;
  }

 private:
  std::mt19937 random_{5};
  int calls_ = 0;
};

void expect_equal(const ConstMatrix& got, const std::function<float(int, int)>& want) {
  for (int row = 0; row < got.rows; ++row) {
    for (int col = 0; col < got.cols; ++col) {
      ASSERT_EQ(load(got, row, col), want(row, col)) << "at " << row << ", " << col;
    }
  }
}

TEST_P(Api, QuantizersRoundTripAndStayInsideTheirOutputs) {
  for (const auto& [rows, cols, block] : {std::tuple{17, 128, Block{1, 128}},
                                          {3, 1368, Block{1, 1368}},
                                          {2, 7168, Block{1, 7168}},
                                          {5, 200, Block{1, 96}},
                                          {130, 131, Block{128, 128}}}) {
    const Matrix x = exact_values(rows, cols);
    const Quantized codes = quantized(rows, cols, block);
    const Matrix restored = matrix(DType::fp16, rows, cols);
    quantize(x, codes, {}, context());
    dequantize(codes, restored, context());
    synchronize();
    expect_equal(codes.scales, [](int, int) { return 1.0F; });
    expect_equal(restored, [&](int row, int col) { return load(x, row, col); });
  }
}

TEST_P(Api, LinearTakesAnyWorkspaceAndNegativeStrides) {
  constexpr int kN = 136;
  for (const auto& [m, k] : {std::pair{1, 1040}, {3, 1040}, {150, 272}, {5, 300}}) {
    const Matrix x = exact_values(m, k);
    const Matrix weights = exact_values(kN, k);
    const Quantized w = quantized(kN, k, {128, 128});
    const Matrix bias{weights.data, DType::bf16, 1, kN};
    Matrix out = matrix(DType::fp32, m, kN);
    out.data = address_of(out, m - 1, 0);
    out.row_stride = -kN;

    quantize(weights, w, {}, context());
    synchronize();
    linear(x, w, out, take(linear_workspace_bytes(x, w), 1),
           {.bias = bias, .constant_weights = true}, context());
    synchronize();
    expect_equal(out, [&](int row, int col) {
      float sum = load(bias, 0, col);
      for (int i = 0; i < x.cols; ++i) sum += load(x, row, i) * load(weights, col, i);
      return sum;
    });
  }
}

TEST_P(Api, RefusesBadArgumentsBeforeWriting) {
  const Matrix x = exact_values(4, 128);
  const Quantized a = quantized(4, 128, {1, 128});
  const Quantized b = quantized(8, 128, {128, 128});
  const Matrix out = matrix(DType::fp32, 4, 8);
  const auto refused = [](const char* message) {
    return testing::ThrowsMessage<InvalidArgument>(testing::HasSubstr(message));
  };
  const auto multiply_with = [&](const std::function<void(Quantized&)>& spoil) {
    return [&, spoil] {
      Quantized spoiled = b;
      spoil(spoiled);
      matmul(a, spoiled, out, {}, context());
    };
  };
  EXPECT_THAT(multiply_with([](Quantized& w) { w.codes.data = nullptr; }),
              refused("b.codes: expected data"));
  EXPECT_THAT(multiply_with([](Quantized& w) { w.codes.rows = -1; }),
              refused("b.codes: expected extents"));
  EXPECT_THAT(multiply_with([](Quantized& w) { w.block.rows = 0; }),
              refused("b.block: expected positive"));
  EXPECT_THAT(multiply_with([](Quantized& w) { w.scales.data = element<char>(w.scales, 0, 1); }),
              refused("b.scales: expected an address aligned for fp32"));
  EXPECT_THAT([&] { linear(x, b, out, take(16), {}, context()); }, refused("workspace: expected"));
  EXPECT_THAT([&] { linear(x, b, out, {static_cast<std::byte*>(x.data), 1024}, {}, context()); },
              refused("overlaps x"));
  EXPECT_THAT([&] { quantize(x, b, {}, context()); },
              refused("out.codes: expected shape [4, 128]"));
  synchronize();
  EXPECT_TRUE(std::isnan(load(out, 0, 0)));
}

INSTANTIATE_TEST_SUITE_P(On, Api, testing::Values(DeviceKind::cpu, DeviceKind::cuda),
                         [](const auto& info) {
                           return info.param == DeviceKind::cpu ? "Cpu" : "Cuda";
                         });

TEST(Workspace, StaysWithin32MegabytesForAnyHeight) {
  const float value = 0;
  for (const std::int64_t k : {std::int64_t{1}, std::int64_t{7168}, std::int64_t{1} << 20}) {
    for (const std::int64_t m : {std::int64_t{0}, std::int64_t{4400}, kMaxExtent}) {
      EXPECT_LE(linear_workspace_bytes({&value, DType::fp32, m, k}, ConstQuantized{}), 32'000'000U);
    }
  }
}

TEST(Context, AnAbsentDeviceIsAnError) {
  const Context absent = Context::cuda(1000);
  EXPECT_THROW(quantize({}, {{nullptr, DType::fp8}, {}, {}}, {}, absent), std::exception);
}

}  // namespace
}  // namespace octavo::test

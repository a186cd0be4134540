// The public C++ API for weights in any format, on each device.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <random>
#include <string>
#include <utility>

#include "arena.hpp"
#include "octavo/octavo.hpp"
#include "reference/element.hpp"

namespace octavo::test {
namespace {

using reference::load;
using reference::store;
using testing::HasSubstr;

constexpr int kN = 72;
constexpr Block kPerChannel{1, kMaxExtent};
constexpr Block kPerTensor{kMaxExtent, kMaxExtent};
constexpr MatmulOptions kUnquantized{.input_format = InputFormat::none};

Weight weight_of(const Quantized& w) {
  return w.codes.dtype == DType::fp8 ? Weight::fp8(w) : Weight::int8(w);
}

auto refused(const char* message) {
  return testing::ThrowsMessage<InvalidArgument>(testing::StartsWith(message));
}

class WeightApi : public Arena {
 protected:
  /// Every back end multiplies these exactly. Those in int8 take its whole range.
  Matrix integers(DType dtype, std::int64_t rows, std::int64_t cols) {
    const Matrix result = matrix(dtype, rows, cols);
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < cols; ++col) {
        if (dtype == DType::int8) {
          *element<std::uint8_t>(result, row, col) = col == 0 ? 0x80 : random_() % 256;
        } else {
          store(result, row, col, static_cast<float>(random_() % 15) - 7);
        }
      }
    }
    return result;
  }

  Quantized weights(DType dtype, std::int64_t k, const Block& block) {
    return {integers(dtype, kN, k),
            filled(DType::fp32, ceil_div(std::int64_t{kN}, block.rows), ceil_div(k, block.cols),
                   [&](int) { return 1 << random_() % 3; }),
            block};
  }

  static void expect_product(const Matrix& out, const Matrix& x, const Quantized& w) {
    synchronize();
    for (int m = 0; m < out.rows; ++m) {
      for (int n = 0; n < out.cols; ++n) {
        double sum = 0;
        for (int k = 0; k < x.cols; ++k) {
          sum += load(x, m, k) * load(w.codes, n, k) *
                 load(w.scales, n / w.block.rows, k / w.block.cols);
        }
        ASSERT_EQ(load(out, m, n), sum) << "at " << m << ", " << n;
      }
    }
  }

 private:
  std::mt19937 random_{7};
};

TEST_P(WeightApi, UnquantizedInputsNeedNoWorkspace) {
  for (const DType codes : {DType::fp8, DType::int8}) {
    for (const DType inputs : {DType::bf16, DType::fp16, DType::fp32}) {
      for (const Block& block : {kPerChannel, kPerTensor, Block{1, 16}, Block{64, 64}}) {
        // On a GPU, rows of 101 values take the slow kernel.
        for (const auto& [m, k] : {std::pair{1, 272}, {19, 144}, {3, 101}}) {
          SCOPED_TRACE(testing::Message() << name_of(codes) << " by " << name_of(inputs) << ", K "
                                          << k << " in blocks of " << block.cols);
          const Matrix x = integers(inputs, m, k);
          const Quantized w = weights(codes, k, block);
          const Matrix out = matrix(DType::fp32, m, kN);
          EXPECT_EQ(linear_workspace_bytes(x, weight_of(w), kUnquantized), 0U);
          linear(x, weight_of(w), out, {}, kUnquantized, context());
          expect_product(out, x, w);
        }
      }
    }
  }
}

TEST_P(WeightApi, MatmulTakesInputsOfTheWeightsOwnType) {
  constexpr int kM = 5;
  constexpr int kK = 208;
  const Matrix ones = filled(DType::fp32, kM, 1, [](int) { return 1; });
  for (const Block& block : {kPerChannel, kPerTensor}) {
    const Matrix out = matrix(DType::fp32, kM, kN);
    const Quantized fp8_rows{integers(DType::fp8, kM, kK), ones, kPerChannel};
    const Quantized fp8 = weights(DType::fp8, kK, block);
    matmul(fp8_rows, Weight::fp8(fp8), out, {}, context());
    expect_product(out, fp8_rows.codes, fp8);

    const Int8Rows int8_rows{integers(DType::int8, kM, kK), ones};
    const Quantized int8 = weights(DType::int8, kK, block);
    matmul(int8_rows, Weight::int8(int8), out, {}, context());
    expect_product(out, int8_rows.codes, int8);

    EXPECT_THAT([&] { matmul(fp8_rows, Weight::int8(int8), out, {}, context()); },
                refused("a.codes: expected int8 for int8 weights, got fp8"));
    EXPECT_THAT([&] { matmul(int8_rows, Weight::fp8(fp8), out, {}, context()); },
                refused("a.codes: expected fp8 for fp8 weights, got int8"));
  }
}

TEST_P(WeightApi, TheExplanationNamesTheInputsThatRan) {
  // Neither 8-bit type holds both of these values, so quantising shows in the result.
  const Matrix x = filled(DType::bf16, 2, 128, [](int) { return 0; });
  store(x, 0, 0, 251);
  store(x, 0, 1, 101);
  for (const DType codes : {DType::fp8, DType::int8}) {
    const Quantized w = weights(codes, 128, kPerChannel);
    for (const InputFormat wanted : {InputFormat::none, InputFormat::fp8, InputFormat::int8}) {
      const MatmulOptions options{.input_format = wanted};
      const Matrix out = matrix(DType::fp32, 2, kN);
      const auto workspace = take(linear_workspace_bytes(x, weight_of(w), options), 1);
      linear(x, weight_of(w), out, workspace, options, context());
      const std::string plan = explain_linear(x, weight_of(w), out, options, context());
      const bool is_permitted =
          wanted == (codes == DType::fp8 ? InputFormat::fp8 : InputFormat::int8);
      if (plan.find("inputs=bf16") != std::string::npos) {
        EXPECT_FALSE(is_permitted && GetParam() == DeviceKind::cpu) << plan;
        expect_product(out, x, w);
        continue;
      }
      EXPECT_TRUE(is_permitted) << plan;
      EXPECT_THAT(plan, HasSubstr(std::string("inputs=") + name_of(codes)));
      const Matrix plain = matrix(DType::fp32, 2, kN);
      linear(x, weight_of(w), plain, {}, kUnquantized, context());
      synchronize();
      EXPECT_FALSE(std::equal(element<float>(out, 0, 0), element<float>(out, 1, 0),
                              element<float>(plain, 0, 0)));
    }
  }
}

TEST_P(WeightApi, TheReleasedCallTakesAnInputFormat) {
  const Matrix x = integers(DType::fp16, 3, 256);
  const Quantized w = weights(DType::fp8, 256, {128, 128});
  const Matrix out = matrix(DType::fp32, 3, kN);
  linear(x, w, out, {}, kUnquantized, context());
  expect_product(out, x, w);
}

TEST_P(WeightApi, RefusesBadArgumentsBeforeWriting) {
  const Matrix x = integers(DType::bf16, 4, 256);
  const Quantized w = weights(DType::int8, 256, {1, 128});
  const Matrix out = matrix(DType::fp32, 4, kN);
  const auto layer = [&](const Weight& weight, const MatmulOptions& options = kUnquantized) {
    return [=] { linear(x, weight, out, {}, options, context()); };
  };
  EXPECT_THAT(layer(Weight::fp8(w)), refused("weight.codes: expected fp8, got int8"));
  EXPECT_THAT(layer(Weight::int8({w.codes, w.scales, {1, 64}})),
              refused("weight.scales: expected shape [72, 4], got [72, 2]"));
  EXPECT_THAT(layer(Weight::int8({w.codes, w.scales, {1, 0}})),
              refused("weight.block: expected positive sizes"));
  EXPECT_THAT(layer(Weight::int8(w).stacked(2, 0, 0)),
              refused("weight: expected one matrix, got a stack of 2"));
  EXPECT_THAT(layer(Weight::int8(weights(DType::int8, 128, kPerChannel))),
              refused("weight: expected shape [N, 256]"));
  EXPECT_THAT(layer(Weight::int8(weights(DType::int8, 256, kPerChannel)), {}),
              refused("workspace: expected"));
  const Int8Rows rows{integers(DType::int8, 4, 256), matrix(DType::fp32, 4, 1)};
  EXPECT_THAT([&] { matmul(rows, Weight::int8(w), out, {}, context()); },
              refused("b: expected one scale along K"));
  synchronize();
  EXPECT_TRUE(std::isnan(load(out, 0, 0)));
}

INSTANTIATE_TEST_SUITE_P(Devices, WeightApi, testing::Values(DeviceKind::cpu, DeviceKind::cuda));

}  // namespace
}  // namespace octavo::test

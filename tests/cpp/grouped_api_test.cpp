// The public C++ API for experts, on each device, with poisoned and misaligned workspace.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>

#include "arena.hpp"
#include "octavo/octavo.hpp"
#include "reference/element.hpp"

namespace octavo::test {
namespace {

using reference::load;

class GroupedApi : public Arena {
 protected:
  Quantized quantized_rows(std::int64_t rows, std::int64_t cols, const Block& block, auto value) {
    return {filled(DType::fp8, rows, cols, value),
            filled(DType::fp32, rows / block.rows, cols / block.cols, [](int) { return 1; }),
            block};
  }

  /// Every weight of expert `e` is `e + 1`.
  Experts experts(std::int64_t count, std::int64_t n, std::int64_t k) {
    Quantized all = quantized_rows(count * n, k, {128, 128}, [&](int row) { return row / n + 1; });
    all.codes.rows = n;
    all.scales.rows = n / 128;
    return {all, count};
  }

  /// The same in INT8, with a scale for each channel.
  Weight int8_experts(std::int64_t count, std::int64_t n, std::int64_t k) {
    Matrix codes = matrix(DType::int8, count * n, k);
    for (std::int64_t expert = 0; expert < count; ++expert) {
      std::fill_n(static_cast<std::int8_t*>(codes.data) + expert * n * k, n * k, expert + 1);
    }
    codes.rows = n;
    const Matrix scales = filled(DType::fp32, n, 1, [](int) { return 1; });
    return Weight::int8({codes, scales, {1, k}}).stacked(count, n * k, 0);
  }

  Matrix indices(std::initializer_list<std::int32_t> values, std::int64_t rows = 1) {
    const Matrix result = matrix(DType::int32, rows, std::ssize(values) / rows);
    std::ranges::copy(values, static_cast<std::int32_t*>(result.data));
    return result;
  }
};

TEST_P(GroupedApi, MultipliesRaggedRowsWhateverTheWorkspaceHolds) {
  constexpr int kK = 4096;  // Long enough to be split when SMs are spare.
  const Quantized a = quantized_rows(6, kK, {1, 128}, [](int row) { return row + 1; });
  const Experts b = experts(3, 128, kK);
  const Groups groups = Groups::ragged(indices({4, 0, 0}), indices({2, 0, 3}));
  for (const int max_sms : {1, 8}) {  // Work indices are drawn, and then K is split.
    const GroupedOptions options{.max_sms = max_sms};
    const auto workspace = take(grouped_matmul_workspace_bytes(a, b, options, context()), 3);
    for (int reuse = 0; reuse < 2; ++reuse) {
      const Matrix out = matrix(DType::fp32, 6, 128);
      grouped_matmul(a, b, groups, out, workspace, options, context());
      synchronize();
      EXPECT_EQ(load(out, 2, 127), 3 * 3 * kK);
      EXPECT_TRUE(std::isnan(load(out, 3, 0)));
      EXPECT_EQ(load(out, 5, 0), 6 * 1 * kK);
    }
  }
}

TEST_P(GroupedApi, MaskedScalesMayBeColumnMajorInEachExpert) {
  Quantized a = quantized_rows(4, 256, {1, 128}, [](int) { return 1; });
  const Matrix scales = filled(DType::fp32, 8, 1, [](int place) { return place; });
  a.scales = {scales.data, DType::fp32, 4, 2, 1, 2};
  const Experts b = experts(2, 128, 256);
  const Matrix out = matrix(DType::fp32, 4, 128);
  const GroupedOptions options{.scale_stride = 4};
  const auto workspace = take(grouped_matmul_workspace_bytes(a, b, options, context()));
  const auto run = [&](const Groups& groups) {
    grouped_matmul(a, b, groups, out, workspace, options, context());
  };
  run(Groups::masked(indices({2, 2})));
  synchronize();
  EXPECT_EQ(load(out, 1, 0), (1 + 3) * 1 * 128);
  EXPECT_EQ(load(out, 3, 0), (5 + 7) * 2 * 128);
  EXPECT_THAT([&] { run(Groups::offsets(indices({2, 4}))); },
              testing::ThrowsMessage<InvalidArgument>(testing::StartsWith("scale_stride: ")));
}

TEST_P(GroupedApi, MaskedActivationLeavesOtherRowsAlone) {
  const Matrix gate_up = filled(DType::bf16, 4, 256, [](int) { return 64; });
  const Quantized out = quantized(4, 128, {1, 128});
  silu_mul_quantize(gate_up, out, {.limit = 32, .counts = indices({1, 2})}, context());
  synchronize();
  for (const int row : {0, 2, 3}) {
    EXPECT_FLOAT_EQ(load(out.codes, row, 127) * load(out.scales, row, 0), 32 * 32);
  }
  EXPECT_TRUE(std::isnan(load(out.codes, 1, 0)) && std::isnan(load(out.scales, 1, 0)));
}

TEST_P(GroupedApi, NormalisesTheUpdatedResidual) {
  const Matrix x = filled(DType::fp16, 2, 200, [](int row) { return row + 1; });
  const Matrix residual = filled(DType::fp16, 2, 200, [](int) { return -5; });
  const Quantized out = quantized(2, 200, {1, 128});
  const Matrix weight = filled(DType::fp32, 1, 200, [](int) { return 7; });
  rms_norm_quantize(x, weight, out, {.epsilon = 0, .residual = residual}, context());
  synchronize();
  EXPECT_EQ(load(residual, 1, 199), -3);
  EXPECT_FLOAT_EQ(load(out.codes, 1, 199) * load(out.scales, 1, 1), -7);
}

TEST_P(GroupedApi, RunsALayerInTheWorkspaceThatItAsksFor) {
  const Matrix x = filled(DType::fp32, 2, 128, [](int) { return 0.25; });
  const Routing routing{indices({11, 10, 12, 11}, 2),
                        filled(DType::bf16, 2, 2, [](int) { return 0.5; })};
  const Experts gate_up = experts(2, 256, 128);
  const Experts down = experts(2, 128, 128);
  const Matrix out = matrix(DType::fp32, 2, 128);
  const MoeOptions options{.first_expert = 10};
  const auto workspace =
      take(moe_workspace_bytes(x, routing, gate_up, down, options, context()), 5);
  EXPECT_THAT(
      [&] { moe(x, routing, gate_up, down, out, workspace.subspan(1), options, context()); },
      testing::ThrowsMessage<InvalidArgument>(testing::StartsWith("workspace: expected")));
  moe(x, routing, gate_up, down, out, workspace, options, context());
  synchronize();
  // Gates of 32 and 64 pass through SiLU unchanged.
  constexpr float kFirst = 0.5F * 32 * 32 * 128;
  constexpr float kSecond = 0.5F * 64 * 64 * 128 * 2;
  EXPECT_NEAR(load(out, 0, 0), kFirst + kSecond, 1e-3 * kSecond);
  EXPECT_NEAR(load(out, 1, 127), kSecond, 1e-3 * kSecond);
}

TEST_P(GroupedApi, MultipliesUnquantisedRowsByAStack) {
  const Matrix a = filled(DType::bf16, 3, 64, [](int row) { return row + 1; });
  const Weight b = int8_experts(2, 16, 64);
  const Matrix out = matrix(DType::fp32, 3, 16);
  const auto workspace = take(grouped_matmul_workspace_bytes(a, b, {}, context()), 3);
  grouped_matmul(a, b, Groups::offsets(indices({1, 3})), out, workspace, {}, context());
  synchronize();
  EXPECT_EQ(load(out, 0, 0), 1 * 1 * 64);
  EXPECT_EQ(load(out, 2, 15), 3 * 2 * 64);
}

TEST_P(GroupedApi, RunsALayerOfStacksOnUnquantisedInputs) {
  const Matrix x = filled(DType::bf16, 2, 128, [](int) { return 0.25; });
  const Routing routing{indices({1, 0}, 2), filled(DType::bf16, 2, 1, [](int) { return 0.5; })};
  const Weight gate_up = int8_experts(2, 256, 128);
  const Weight down = int8_experts(2, 128, 128);
  const Matrix out = matrix(DType::bf16, 2, 128);
  const MoeOptions options{.input_format = InputFormat::none};
  const auto workspace =
      take(moe_workspace_bytes(x, routing, gate_up, down, options, context()), 5);
  moe(x, routing, gate_up, down, out, workspace, options, context());
  synchronize();
  EXPECT_EQ(load(out, 0, 0), 0.5F * 64 * 64 * 128 * 2);
  EXPECT_EQ(load(out, 1, 127), 0.5F * 32 * 32 * 128);
}

TEST_P(GroupedApi, RunsALayerWithEveryOptionInPlace) {
  const Matrix x = filled(DType::bf16, 2, 128, [](int) { return 0.25; });
  const Routing routing{indices({2, 1, 0, 3}, 2),
                        filled(DType::fp32, 2, 2, [](int) { return 0.5; })};
  const Weight experts = int8_experts(2, 128, 128);
  const MoeOptions options{
      .gate = {.function = Gate::Function::relu2, .layout = Gate::Layout::ungated},
      .gate_up_bias = filled(DType::fp16, 2, 128, [](int expert) { return -14 - 14 * expert; }),
      .down_bias = filled(DType::fp32, 2, 128, [](int expert) { return 64 * expert; }),
      .expert_map = indices({0, -1, 1}),
      .weights_on_input = true,
      .scale = 0.25};
  const auto workspace =
      take(moe_workspace_bytes(x, routing, experts, experts, options, context()), 5);
  moe(x, routing, experts, experts, x, workspace, options, context());
  synchronize();
  EXPECT_EQ(load(x, 0, 0), 0.25F * (4 * 4 * 128 * 2 + 64));
  EXPECT_EQ(load(x, 1, 127), 0.25F * (2 * 2 * 128));
}

TEST_P(GroupedApi, LeavesTheResultsOfQuantisedTokensUncombined) {
  const ConstQuantized x = quantized_rows(1, 128, {1, 128}, [](int) { return 0.25; });
  const Routing routing{indices({7, 1}), filled(DType::bf16, 1, 2, [](int) { return 0.5; })};
  const auto stack = [&](std::int64_t n) {
    const Experts each = experts(2, n, 128);
    return Weight::fp8(each.first).stacked(each.count, each.code_stride, each.scale_stride);
  };
  const Weight gate_up = stack(256);
  const Weight down = stack(128);
  const Matrix out = matrix(DType::fp32, 2, 128);
  const MoeOptions options{.input_format = InputFormat::none, .combine = false};
  const auto workspace =
      take(moe_workspace_bytes(x, routing, gate_up, down, options, context()), 1);
  moe(x, routing, gate_up, down, out, workspace, options, context());
  synchronize();
  EXPECT_EQ(load(out, 0, 0), 0);
  EXPECT_EQ(load(out, 1, 127), 0.5F * 64 * 64 * 128 * 2);

  const auto refused = [](const char* start) {
    return testing::ThrowsMessage<InvalidArgument>(testing::StartsWith(start));
  };
  const ConstQuantized narrow = quantized_rows(1, 128, {1, 64}, [](int) { return 1; });
  EXPECT_THAT([&] { moe(narrow, routing, gate_up, down, out, workspace, options, context()); },
              refused("x.block: expected [1, 128]"));
  const Weight integers = int8_experts(2, 256, 128);
  EXPECT_THAT([&] { moe(x, routing, integers, down, out, workspace, options, context()); },
              refused("x: expected unquantised values for int8 experts"));
}

INSTANTIATE_TEST_SUITE_P(Devices, GroupedApi, testing::Values(DeviceKind::cpu, DeviceKind::cuda));

}  // namespace
}  // namespace octavo::test

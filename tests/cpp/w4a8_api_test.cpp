// The public C++ API for W4A8, on each device.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <cstring>

#include "arena.hpp"
#include "octavo/octavo.hpp"
#include "reference/element.hpp"

namespace octavo::test {
namespace {

using reference::load;

class W4A8Api : public Arena {
 protected:
  Matrix bytes(std::int64_t rows, std::int64_t cols, int value) {
    const Matrix result = matrix(DType::int8, rows, cols);
    std::memset(result.data, value, rows * cols);
    return result;
  }

  /// Each channel is `(code - 2) * 3 * 0.5`, with codes of 1 in a pack's first half and then 7.
  Int4Weight weight() {
    return {.packed = bytes(64, 128, 0x71),
            .scales = filled(DType::fp16, 1, 64, [](int) { return 0.5; }),
            .group_scales = bytes(2, 64, 3),
            .group_zeros = bytes(2, 64, -6),
            .rows = 50,
            .cols = 200};
  }
};

TEST_P(W4A8Api, LinearEqualsItsTwoSteps) {
  const Matrix x = filled(DType::bf16, 3, 200, [](int row) { return 127 << row; });
  const Int4Weight w = weight();
  const Int8Rows a{matrix(DType::int8, 3, 200), matrix(DType::fp16, 3, 1),
                   matrix(DType::fp32, 3, 1)};
  const Matrix stepwise = matrix(DType::fp32, 3, 50);
  const Matrix at_once = matrix(DType::fp32, 3, 50);
  quantize_int8(x, a, {}, context());
  matmul(a, w, stepwise, {}, context());
  linear(x, w, at_once, take(linear_workspace_bytes(x, w), 1), {}, context());
  synchronize();
  EXPECT_EQ(load(a.sums, 2, 0), 508 * 200);
  for (const Matrix& out : {stepwise, at_once}) {
    EXPECT_EQ(load(out, 0, 15), 127 * 200 * -1.5);
    EXPECT_EQ(load(out, 2, 49), 508 * 200 * 7.5);
  }
}

/// An H100's matmul quantises it. The weights' padding is not zero, so the codes' must be.
TEST_P(W4A8Api, LinearOfALoneToken) {
  const Matrix x = filled(DType::bf16, 1, 208, [](int) { return 254; });
  Int4Weight w = weight();
  w.cols = x.cols;
  for (const bool constant : {false, true}) {
    const Matrix out = matrix(DType::fp32, 1, 50);
    linear(x, w, out, take(linear_workspace_bytes(x, w)), {.constant_weights = constant},
           context());
    synchronize();
    EXPECT_EQ(load(out, 0, 15), 254 * 208 * -1.5);
    EXPECT_EQ(load(out, 0, 49), 254 * 208 * 7.5);
  }
}

TEST_P(W4A8Api, RefusesWeightsThatItCannotRead) {
  const Matrix x = filled(DType::bf16, 1, 200, [](int) { return 1; });
  const Matrix out = matrix(DType::fp32, 1, 50);
  const auto refuses = [&](const char* complaint, auto spoil) {
    Int4Weight w = weight();
    spoil(w);
    EXPECT_THAT([&] { linear(x, w, out, take(1024), {}, context()); },
                testing::ThrowsMessage<InvalidArgument>(testing::StartsWith(complaint)));
  };
  refuses("weight.packed: expected a row stride of 128",
          [](auto& w) { w.packed.row_stride = 256; });
  refuses("weight.group_zeros: expected contiguous rows",
          [](auto& w) { w.group_zeros.row_stride = 65; });
  refuses("weight.group_scales: expected int8", [](auto& w) { w.group_scales = {}; });
  refuses("weight.zeros: expected none", [](auto& w) { w.zeros = w.scales; });
}

INSTANTIATE_TEST_SUITE_P(Devices, W4A8Api, testing::Values(DeviceKind::cpu, DeviceKind::cuda));

}  // namespace
}  // namespace octavo::test

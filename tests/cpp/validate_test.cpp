#include "ops/validate.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <random>
#include <set>

#include "numeric/view.hpp"

namespace octavo::ops {
namespace {

std::multiset<const std::byte*> bytes_of(const ConstMatrix& matrix) {
  std::multiset<const std::byte*> bytes;
  for (int row = 0; row < matrix.rows; ++row) {
    for (int col = 0; col < matrix.cols; ++col) {
      const auto* first = static_cast<const std::byte*>(address_of(matrix, row, col));
      for (int i = 0; i < size_of(matrix.dtype); ++i) bytes.insert(first + i);
    }
  }
  return bytes;
}

bool is_refused(const ConstMatrix& out, const ConstMatrix& input) {
  try {
    check_writable({"out"}, out, {{{"input"}, input}});
    return false;
  } catch (const InvalidArgument&) {
    return true;
  }
}

TEST(Overlap, IsNeverMissedAndSelfOverlapIsExact) {
  std::array<float, 1024> buffer{};
  std::mt19937 random(4);
  const auto between = [&](int low, int high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  const auto any_view = [&]() -> ConstMatrix {
    return {&buffer.at(between(480, 540)),
            static_cast<DType>(between(0, 3)),
            between(1, 5),
            between(1, 5),
            between(-16, 16),
            between(-6, 6)};
  };
  for (int trial = 0; trial < 10'000; ++trial) {
    const ConstMatrix out = any_view();
    const ConstMatrix input = any_view();
    const auto written = bytes_of(out);
    ASSERT_EQ(is_refused(out, {}), std::ranges::adjacent_find(written) != written.end());
    const bool shared =
        std::ranges::any_of(bytes_of(input), [&](auto* byte) { return written.contains(byte); });
    ASSERT_TRUE(!shared || is_refused(out, input));
  }
}

TEST(Overlap, TellsApartColumnsOfOneBuffer) {
  std::array<float, 40> buffer{};
  const auto columns = [&](int first, int count) -> ConstMatrix {
    return {&buffer.at(first), DType::fp32, 4, count, 10};
  };
  EXPECT_FALSE(is_refused(columns(0, 6), columns(6, 4)));
  EXPECT_FALSE(is_refused(columns(6, 4), columns(0, 6)));
  EXPECT_TRUE(is_refused(columns(0, 7), columns(6, 4)));
}

}  // namespace
}  // namespace octavo::ops

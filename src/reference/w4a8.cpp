#include "numeric/w4a8.hpp"

#include <cstdint>
#include <vector>

#include "reference/element.hpp"
#include "reference/reference.hpp"

namespace octavo::reference {
namespace {

/// `code * group scale + group zero`, for one channel.
std::vector<int> weights_of(const Int4Weight& b, std::int64_t n) {
  std::vector<int> weights(b.cols);
  for (std::int64_t k = 0; k < b.cols; ++k) {
    const int byte =
        static_cast<const std::uint8_t*>(b.packed.data)[w4a8::byte_of(n, k, 2 * b.packed.cols)];
    weights[k] = byte >> w4a8::shift_of(n) & 0xF;
    if (b.group_scales.data == nullptr) continue;
    const auto of_group = [&](const ConstMatrix& matrix) {
      return *element<std::int8_t>(matrix, k / w4a8::kGroupCols, w4a8::group_column_of(n));
    };
    weights[k] = weights[k] * of_group(b.group_scales) + of_group(b.group_zeros);
  }
  return weights;
}

}  // namespace

void matmul(const W4A8Problem& problem) {
  const ConstInt8Rows& a = problem.a;
  const Int4Weight& b = problem.b;
  for (std::int64_t n = 0; n < problem.n(); ++n) {
    const std::vector<int> weights = weights_of(b, n);
    for (std::int64_t m = 0; m < problem.m(); ++m) {
      std::int64_t sum = 0;  // Only invalid weights need more than 32 bits.
      for (std::int64_t k = 0; k < problem.k(); ++k) {
        sum += std::int64_t{*element<std::int8_t>(a.codes, m, k)} * weights[k];
      }
      float bias = problem.bias.data != nullptr ? load(problem.bias, 0, n) : w4a8::kNoBias;
      if (b.zeros.data != nullptr)
        bias = w4a8::offset(load(b.zeros, 0, n), load(a.sums, m, 0), bias);
      store(problem.out, m, n,
            w4a8::result(static_cast<std::int32_t>(sum), load(b.scales, 0, n), load(a.scales, m, 0),
                         bias));
    }
  }
}

}  // namespace octavo::reference

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "reference/element.hpp"
#include "reference/reference.hpp"

namespace octavo::reference {
namespace {

using Fp8Values = std::array<double, 256>;

Fp8Values decode_every_code() {
  Fp8Values values{};
  for (std::size_t code = 0; code < values.size(); ++code) {
    values[code] = Fp8::decode(static_cast<Fp8::Code>(code));
  }
  return values;
}

/// Row `m` of `a` times row `n` of `b`.
double dot(const ConstQuantized& a, std::int64_t m, const ConstQuantized& b, std::int64_t n) {
  static const Fp8Values values = decode_every_code();
  double sum = 0;
  for (std::int64_t j = 0; j < a.scales.cols; ++j) {
    const std::int64_t end = std::min((j + 1) * a.block.cols, a.codes.cols);
    double block_sum = 0;
    for (std::int64_t k = j * a.block.cols; k < end; ++k) {
      block_sum +=
          values[*element<Fp8::Code>(a.codes, m, k)] * values[*element<Fp8::Code>(b.codes, n, k)];
    }
    sum += block_sum * load(a.scales, m / a.block.rows, j) * load(b.scales, n / b.block.rows, j);
  }
  return sum;
}

}  // namespace

void matmul(const MatmulProblem& problem) {
  for (std::int64_t m = 0; m < problem.m(); ++m) {
    for (std::int64_t n = 0; n < problem.n(); ++n) {
      const double bias = problem.has_bias() ? load(problem.bias, 0, n) : 0;
      store(problem.out, m, n, static_cast<float>(dot(problem.a, m, problem.b, n) + bias));
    }
  }
}

}  // namespace octavo::reference

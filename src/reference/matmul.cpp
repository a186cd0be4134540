#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <tuple>
#include <vector>

#include "format/table.hpp"
#include "numeric/int8.hpp"
#include "reference/element.hpp"
#include "reference/reference.hpp"

namespace octavo::reference {
namespace {

/// A token's or a channel's codes, with no scale applied.
using Values = std::span<const float>;

double dot(Values token, Values channel, std::int64_t first, std::int64_t end) {
  double sum = 0;
  for (std::int64_t k = first; k < end; ++k) sum += double{token[k]} * channel[k];
  return sum;
}

/// A double holds the integer sum exactly. Only invalid weights need more than 32 bits.
float exact_result(const Problem& problem, std::int64_t m, std::int64_t n, double sum) {
  const auto& [a, b] = std::tie(problem.a, problem.b);
  float bias = problem.has_bias() ? load(problem.bias, 0, n) : int8::kNoBias;
  if (b.zeros.data != nullptr) bias = int8::offset(load(b.zeros, n, 0), load(a.sums, m, 0), bias);
  return int8::result(static_cast<std::int32_t>(static_cast<std::int64_t>(sum)),
                      load(b.scales, n / b.block.rows, 0), load(a.scales, m, 0), bias);
}

float result(const Problem& problem, std::int64_t m, std::int64_t n, Values token, Values channel) {
  const auto& [a, b] = std::tie(problem.a, problem.b);
  if (problem.operands().has_exact_sums()) {
    return exact_result(problem, m, n, dot(token, channel, 0, problem.k()));
  }
  double sum = 0;
  for (std::int64_t first = 0; first < problem.k(); first += b.block.cols) {
    const std::int64_t j = first / b.block.cols;
    const double token_scale = a.scales.data != nullptr ? load(a.scales, m / a.block.rows, j) : 1;
    sum += dot(token, channel, first, std::min(first + b.block.cols, b.cols)) * token_scale *
           load(b.scales, n / b.block.rows, j);
  }
  if (b.zeros.data != nullptr) {
    sum -= load(b.zeros, n, 0) * std::accumulate(token.begin(), token.end(), 0.0);
  }
  return static_cast<float>(sum + (problem.has_bias() ? load(problem.bias, 0, n) : 0));
}

}  // namespace

void matmul(const Problem& problem) {
  const std::int64_t k = problem.k();
  std::vector<float> tokens(problem.m() * k);
  for (std::int64_t i = 0; i < std::ssize(tokens); ++i) {
    tokens[i] = load(problem.a.codes, i / k, i % k);
  }
  std::vector<float> channel(k);
  for (std::int64_t n = 0; n < problem.n(); ++n) {
    for (std::int64_t i = 0; i < k; ++i) channel[i] = format::value_of(problem.b, n, i);
    for (std::int64_t m = 0; m < problem.m(); ++m) {
      float value = result(problem, m, n, Values(tokens).subspan(m * k, k), channel);
      if (problem.addend.data != nullptr) value += load(problem.addend, m, n);
      store(problem.out, m, n, value);
    }
  }
}

}  // namespace octavo::reference

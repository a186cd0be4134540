#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "numeric/activation.hpp"
#include "reference/element.hpp"
#include "reference/reference.hpp"

namespace octavo::reference {
namespace {

/// Quantises `value(col)` for each column into one row of `out`.
template <class Value>
void quantize_row(const Quantized& out, std::int64_t row, const QuantizeOptions& options,
                  Value value) {
  std::vector<float> values(out.codes.cols);
  for (std::int64_t col = 0; col < out.codes.cols; ++col) values[col] = value(col);
  reference::quantize({values.data(), DType::fp32, 1, out.codes.cols},
                      {slice_rows(out.codes, row, 1), slice_rows(out.scales, row, 1), out.block},
                      options);
}

float sum_of_squares(const ConstMatrix& x, std::int64_t row) {
  std::array<float, kNormSums> sums{};
  for (std::int64_t col = 0; col < x.cols; ++col) {
    float& sum = sums[col / kNormRun % kNormSums];
    sum = std::fma(load(x, row, col), load(x, row, col), sum);
  }
  for (int distance = 1; distance < kNormSums; distance *= 2) {
    for (int i = 0; i < kNormSums; i += 2 * distance) sums[i] += sums[i + distance];
  }
  return sums[0];
}

}  // namespace

void run(const SiluMulStep& step) {
  const std::int64_t width = step.out.codes.cols;
  for (std::int64_t row = 0; row < step.gate_up.rows; ++row) {
    if (step.counts.data != nullptr) {
      const std::int64_t capacity = step.gate_up.rows / step.counts.cols;
      if (row % capacity >= load_index(step.counts, 0, row / capacity)) continue;
    }
    quantize_row(step.out, row, step.options, [&](std::int64_t col) {
      const float gate = load(step.gate_up, row, col);
      const float up = load(step.gate_up, row, width + col);
      if (step.limit == 0) return silu(gate) * up;
      return silu(at_most(gate, step.limit)) * within(up, step.limit);
    });
  }
}

void run(const RmsNormStep& step) {
  const bool adds = step.residual.data != nullptr;
  const ConstMatrix source = adds ? step.residual : step.x;
  for (std::int64_t row = 0; row < source.rows; ++row) {
    for (std::int64_t col = 0; adds && col < source.cols; ++col) {
      store(step.residual, row, col, load(step.residual, row, col) + load(step.x, row, col));
    }
    const float factor = inverse_rms(sum_of_squares(source, row), source.cols, step.epsilon);
    quantize_row(step.out, row, step.options, [&](std::int64_t col) {
      return load(source, row, col) * factor * load(step.weight, 0, col);
    });
  }
}

void run(const DispatchStep& step) {
  const std::int64_t choices = step.ids.cols;
  const auto expert_of = [&](std::int64_t i) { return step.expert_of(i / choices, i % choices); };
  std::vector<std::int32_t> next(step.experts + 1);
  for (std::int64_t i = 0; i < step.ids.rows * choices; ++i) {
    if (expert_of(i) >= 0) ++next[expert_of(i)];
  }
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  std::ranges::copy(next, step.offsets);
  for (std::int64_t i = 0; i < step.ids.rows * choices; ++i) {
    step.rows[i] = expert_of(i) < 0 ? -1 : next[expert_of(i)]++;
    if (step.rows[i] < 0) continue;
    quantize_row(step.out, step.rows[i], {},
                 [&](std::int64_t col) { return load(step.x, i / choices, col); });
  }
}

void run(const CombineStep& step) {
  const std::int64_t choices = step.weights.cols;
  for (std::int64_t token = 0; token < step.out.rows; ++token) {
    for (std::int64_t col = 0; col < step.out.cols; ++col) {
      float sum = 0;
      for (std::int64_t choice = 0; choice < choices; ++choice) {
        const std::int32_t row = step.rows[token * choices + choice];
        if (row < 0) continue;
        sum = std::fma(load(step.products, row, col), load(step.weights, token, choice), sum);
      }
      store(step.out, token, col, sum);
    }
  }
}

}  // namespace octavo::reference

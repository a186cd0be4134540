// The quantisers that take a row at a time.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <vector>

#include "numeric/activation.hpp"
#include "numeric/int8.hpp"
#include "reference/element.hpp"
#include "reference/reference.hpp"

namespace octavo::reference {
namespace {

using Row = std::vector<float>;

/// In the order that activation.hpp states.
float sum_of_squares(const Row& values) {
  std::array<float, kNormSums> sums{};
  for (std::size_t col = 0; col < values.size(); ++col) {
    float& sum = sums[col / kNormRun % kNormSums];
    sum = std::fma(values[col], values[col], sum);
  }
  for (int distance = 1; distance < kNormSums; distance *= 2) {
    for (int i = 0; i < kNormSums; i += 2 * distance) sums[i] += sums[i + distance];
  }
  return sums[0];
}

Row row_of(const ConstMatrix& x, std::int64_t row) {
  Row values(x.cols);
  for (std::int64_t col = 0; col < x.cols; ++col) values[col] = load(x, row, col);
  return values;
}

Row row_of(const Gating& source, std::int64_t row) {
  Row values = row_of(source.gate_up, row);
  const std::size_t width = values.size() / 2;
  for (std::size_t col = 0; col < width; ++col) {
    values[col] = gated(values[col], values[width + col], source.limit);
  }
  values.resize(width);
  return values;
}

/// Updates the residual too.
Row row_of(const Norming& source, std::int64_t row) {
  const auto& [x, residual, weight, epsilon] = source;
  const bool adds = residual.data != nullptr;
  for (std::int64_t col = 0; adds && col < x.cols; ++col) {
    store(residual, row, col, load(residual, row, col) + load(x, row, col));
  }
  Row values = row_of(adds ? residual : x, row);
  const float factor = inverse_rms(sum_of_squares(values), x.cols, epsilon);
  for (std::int64_t col = 0; col < x.cols; ++col)
    values[col] = values[col] * factor * load(weight, 0, col);
  return values;
}

void run_row(const auto& step, std::int64_t row) {
  const Row values = row_of(step.source, row);
  reference::quantize({values.data(), DType::fp32, 1, std::ssize(values)},
                      slice_rows(step.out, row, 1), step.options);
}

void to_int8(const auto& step) {
  const Int8Rows& out = step.out;
  for (std::int64_t row = 0; row < out.codes.rows; ++row) {
    const Row values = row_of(step.source, row);
    float amax = 0;
    for (const float value : values) amax = max_magnitude(amax, value);
    store(out.scales, row, 0, int8::row_scale(amax, step.floor, out.scales.dtype));
    const float scale = load(out.scales, row, 0);
    std::int64_t sum = 0;
    for (std::int64_t col = 0; col < out.codes.cols; ++col) {
      const int code = int8::code_of(values[col] / scale);
      *element<std::int8_t>(out.codes, row, col) = static_cast<std::int8_t>(code);
      sum += code;
    }
    if (out.sums.data != nullptr) store(out.sums, row, 0, int8::row_sum(sum, scale));
  }
}

}  // namespace

void run(const SiluMulStep& step) {
  for (std::int64_t row = 0; row < step.out.codes.rows; ++row) {
    if (step.wants(row)) run_row(step, row);
  }
}

void run(const RmsNormStep& step) {
  for (std::int64_t row = 0; row < step.out.codes.rows; ++row) run_row(step, row);
}

void run(const Int8Step<ConstMatrix>& step) { to_int8(step); }
void run(const Int8Step<Gating>& step) { to_int8(step); }
void run(const Int8Step<Norming>& step) { to_int8(step); }

}  // namespace octavo::reference

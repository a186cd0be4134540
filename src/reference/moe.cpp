#include <cmath>
#include <cstdint>

#include "reference/element.hpp"
#include "reference/reference.hpp"

namespace octavo::reference {

void run(const DispatchStep& step) {
  const std::int64_t choices = step.ids.cols;
  step.sort_on_host();
  for (std::int64_t i = 0; i < step.ids.rows * choices; ++i) {
    if (step.rows[i] < 0) continue;
    put_row(slice_rows(step.x, i / choices, 1), step.out, step.rows[i], {});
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

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "reference/element.hpp"
#include "reference/reference.hpp"

namespace octavo::reference {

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
    reference::quantize(slice_rows(step.x, i / choices, 1), slice_rows(step.out, step.rows[i], 1),
                        {});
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

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "reference/element.hpp"
#include "reference/reference.hpp"

namespace octavo::reference {
namespace {

using namespace indexer;

float score_of(const ScoreStep& step, int row, Slot slot) {
  const std::uint8_t* key = step.keys.codes_at(slot);
  double sum = 0;
  for (int head = 0; head < step.heads(); ++head) {
    double product = 0;
    for (int col = 0; col < step.keys.width(); ++col) {
      product += load(step.queries.codes, std::int64_t{row} * step.heads() + head, col) *
                 Fp8::decode(key[col]);
    }
    sum += load(step.queries.weights, row, head) * (product < 0 ? 0 : product);
  }
  return static_cast<float>(sum * *step.keys.scale_at(slot));
}

}  // namespace

void run(const ScoreStep& step) {
  for (int row = 0; row < step.ranges.rows(); ++row) {
    const Range range = step.ranges.of_row(row);
    for (int i = 0; i < range.length; ++i) {
      const float score =
          score_of(step, row, step.keys.find(row / step.ranges.tokens(), range.start + i));
      const int col = step.first_column(range) + i;
      if (step.writes_merits()) {
        *element<std::uint32_t>(step.out, row, col) = merit_of(score);
      } else {
        store(step.out, row, col, score);
      }
    }
  }
}

void run(const SelectStep& step) {
  for (int row = 0; row < step.ranges.rows(); ++row) {
    std::vector<int> positions(step.ranges.of_row(row).length);
    std::iota(positions.begin(), positions.end(), 0);
    if (std::ssize(positions) > step.k()) {
      std::ranges::sort(positions, std::greater(), [&](int position) {
        return std::pair(*element<std::uint32_t>(step.merits, row, position), -position);
      });
      positions.resize(step.k());
      std::ranges::sort(positions);
    }
    positions.resize(step.k(), -1);
    for (int i = 0; i < step.k(); ++i) *element<int>(step.out, row, i) = positions[i];
  }
}

void run(const StoreStep& step) {
  const int width = step.pages.width();
  for (int row = 0; row < step.keys.rows; ++row) {
    const std::int64_t index = load_index(step.slots, 0, row);
    if (index < 0) continue;
    const Slot slot = step.pages.slot_at(index);
    reference::quantize(slice_rows(step.keys, row, 1),
                        {{step.pages.codes_at(slot), DType::fp8, 1, width},
                         {step.pages.scale_at(slot), DType::fp32, 1, 1},
                         {1, width}},
                        step.options);
  }
}

void run(const GatherStep& step) {
  for (int row = 0; row < step.codes.rows; ++row) {
    const Slot slot = step.source_of(row);
    if (slot.page < 0) continue;
    std::copy_n(step.keys.codes_at(slot), step.keys.width(),
                element<std::uint8_t>(step.codes, row, 0));
    *element<float>(step.scales, row, 0) = *step.keys.scale_at(slot);
  }
}

}  // namespace octavo::reference

#include <cmath>
#include <cstdint>
#include <vector>

#include "reference/element.hpp"
#include "reference/reference.hpp"

namespace octavo::reference {
namespace {

/// A local choice.
struct Choice {
  Choice(const SortedChoices& choices, int index)
      : row(choices.rows[index]),
        expert(choices.expert_of(index / choices.top_k(), index % choices.top_k())),
        weight(load(choices.weights, index / choices.top_k(), index % choices.top_k())) {}

  float bias_at(const ConstMatrix& bias, std::int64_t col) const {
    return bias.data != nullptr ? load(bias, expert, col) : 0;
  }

  int row;
  int expert;
  float weight;
};

void copy_row(const ConstMatrix& source, const Matrix& out, int row) {
  for (std::int64_t col = 0; col < source.cols; ++col) store(out, row, col, load(source, 0, col));
}

/// Puts a matrix of one row into a step's output, with or without quantising it.
void put_row(const ConstMatrix& values, const Quantized& out, int row) {
  if (has_codes(out)) {
    reference::quantize(values, slice_rows(out, row, 1), {});
  } else {
    copy_row(values, out.codes, row);
  }
}

}  // namespace

void run(const DispatchStep& step) {
  const SortedChoices& choices = step.choices;
  choices.sort_on_host();
  for (int i = 0; i < choices.count(); ++i) {
    const int row = choices.rows[i];
    if (row < 0) continue;
    const ConstQuantized token = slice_rows(step.x, i / choices.top_k(), 1);
    if (has_codes(token)) {
      copy_row(token.codes, step.out.codes, row);
      copy_row(token.scales, step.out.scales, row);
    } else {
      put_row(token.codes, step.out, row);
    }
  }
}

void run(const GateStep& step) {
  const std::int64_t width = step.out.codes.cols;
  std::vector<float> values(width);
  for (int i = 0; i < step.choices.count(); ++i) {
    if (step.choices.rows[i] < 0) continue;
    const Choice choice(step.choices, i);
    const auto finished = [&](std::int64_t col) {
      return std::fma(load(step.products, choice.row, col),
                      step.choices.input_factor(choice.weight), choice.bias_at(step.bias, col));
    };
    for (std::int64_t col = 0; col < width; ++col) {
      values[col] =
          step.gate(finished(step.gate.gate_row(col)), finished(step.gate.up_row(col, width)));
    }
    put_row({values.data(), DType::fp32, 1, width}, step.out, choice.row);
  }
}

void run(const CombineStep& step) {
  for (int row = 0; row < step.out.rows; ++row) {
    for (std::int64_t col = 0; col < step.out.cols; ++col) {
      float sum = 0;
      for (int i = row * step.terms; i < (row + 1) * step.terms; ++i) {
        if (step.choices.rows[i] < 0) continue;
        const Choice choice(step.choices, i);
        const float result = load(step.products, choice.row, col) + choice.bias_at(step.bias, col);
        sum = std::fma(result, step.choices.output_factor(choice.weight), sum);
      }
      store(step.out, row, col, sum);
    }
  }
}

void run(const PaddingStep& step) {
  for (int expert = 0; expert < step.spans.cols; ++expert) step.write_span(expert);
  for (int row = 0; row < step.cleared.rows; ++row) {
    if (!step.is_padding(row)) continue;
    for (int col = 0; col < step.cleared.cols; ++col) store(step.cleared, row, col, 0);
  }
}

}  // namespace octavo::reference

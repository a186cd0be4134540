// The MoE layer's steps around its matmuls.
#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/blocks.hpp"
#include "cpu/threads.hpp"

namespace octavo::cpu {
namespace {

/// A local choice.
class Choice {
 public:
  Choice(const SortedChoices& choices, std::int64_t index, const RowKernels& kernels)
      : kernels_(kernels), row_(choices.rows[index]) {
    const At at{index / choices.top_k(), index % choices.top_k()};
    expert_ = choices.expert_of(at.row, at.col);
    kernels.load(choices.weights, at, {&weight_, 1});
  }

  int row() const { return row_; }
  float weight() const { return weight_; }

  /// `values = products * factor + bias`, by way of `scratch`.
  void finish(const ConstMatrix& products, float factor, const ConstMatrix& bias,
              std::span<float> scratch, std::span<float> values) const {
    if (bias.data != nullptr) {
      kernels_.load(bias, {expert_}, values);
    } else {
      std::ranges::fill(values, 0.0F);
    }
    kernels_.load(products, {row_}, scratch);
    kernels_.add_weighted(values, scratch.data(), factor);
  }

 private:
  const RowKernels& kernels_;
  int row_;
  int expert_;
  float weight_ = 0;
};

/// fp32 holds every code and value exactly.
void copy_row(const ConstMatrix& source, const Matrix& out, int row, std::span<float> scratch,
              const RowKernels& kernels) {
  const auto values = scratch.first(source.cols);
  kernels.load(source, {}, values);
  kernels.store(out, {row}, values);
}

/// Puts a matrix of one row into a step's output, with or without quantising it.
void put_row(const ConstMatrix& values, const Quantized& out, int row, std::span<float> scratch,
             const RowKernels& kernels) {
  if (has_codes(out)) {
    quantize_row(values, out, row, {}, kernels);
  } else {
    copy_row(values, out.codes, row, scratch, kernels);
  }
}

}  // namespace

void run(const DispatchStep& step, const Host& host) {
  const RowKernels& kernels = host.kernels.rows;
  const SortedChoices& choices = step.choices;
  const std::int64_t cols = step.x.codes.cols;
  choices.sort_on_host();
  for_each_range(host.executor, choices.count(), cols, [&](std::int64_t first, std::int64_t end) {
    std::vector<float> scratch(cols);
    for (std::int64_t i = first; i < end; ++i) {
      const int row = choices.rows[i];
      if (row < 0) continue;
      const ConstQuantized token = slice_rows(step.x, i / choices.top_k(), 1);
      if (has_codes(token)) {
        copy_row(token.codes, step.out.codes, row, scratch, kernels);
        copy_row(token.scales, step.out.scales, row, scratch, kernels);
      } else {
        put_row(token.codes, step.out, row, scratch, kernels);
      }
    }
  });
}

void run(const GateStep& step, const Host& host) {
  const RowKernels& kernels = host.kernels.rows;
  const SortedChoices& choices = step.choices;
  const std::int64_t cols = step.products.cols;
  const std::int64_t width = step.out.codes.cols;
  for_each_range(host.executor, choices.count(), cols, [&](std::int64_t first, std::int64_t end) {
    std::vector<float> scratch(cols);
    std::vector<float> finished(cols);
    std::vector<float> gates(width);
    std::vector<float> ups(width);
    for (std::int64_t i = first; i < end; ++i) {
      if (choices.rows[i] < 0) continue;
      const Choice choice(choices, i, kernels);
      choice.finish(step.products, choices.input_factor(choice.weight()), step.bias, scratch,
                    finished);
      for (std::int64_t col = 0; col < width; ++col) {
        gates[col] = finished[step.gate.gate_row(col)];
        ups[col] = finished[step.gate.up_row(col, width)];
      }
      kernels.any_gate(gates, ups.data(), step.gate);
      put_row({gates.data(), DType::fp32, 1, width}, step.out, choice.row(), scratch, kernels);
    }
  });
}

void run(const CombineStep& step, const Host& host) {
  const RowKernels& kernels = host.kernels.rows;
  const SortedChoices& choices = step.choices;
  const std::int64_t cols = step.out.cols;
  const auto combine = [&](std::int64_t first, std::int64_t end) {
    std::vector<float> scratch(cols);
    std::vector<float> finished(cols);
    std::vector<float> sums(cols);
    for (std::int64_t row = first; row < end; ++row) {
      std::ranges::fill(sums, 0.0F);
      for (std::int64_t i = row * step.terms; i < (row + 1) * step.terms; ++i) {
        if (choices.rows[i] < 0) continue;
        const Choice choice(choices, i, kernels);
        choice.finish(step.products, 1, step.bias, scratch, finished);
        kernels.add_weighted(sums, finished.data(), choices.output_factor(choice.weight()));
      }
      kernels.store(step.out, {row}, sums);
    }
  };
  for_each_range(host.executor, step.out.rows, step.terms * cols, combine);
}

void run(const PaddingStep& step, const Host& host) {
  for (int expert = 0; expert < step.spans.cols; ++expert) step.write_span(expert);
  const std::vector<float> zeros(step.cleared.cols);
  for (int row = 0; row < step.cleared.rows; ++row) {
    if (step.is_padding(row)) host.kernels.rows.store(step.cleared, {row}, zeros);
  }
}

}  // namespace octavo::cpu

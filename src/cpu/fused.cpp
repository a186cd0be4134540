// The quantisers that take a row at a time.
#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>
#include <type_traits>

#include "cpu/backend.hpp"
#include "cpu/blocks.hpp"
#include "cpu/scratch.hpp"
#include "cpu/threads.hpp"
#include "numeric/activation.hpp"
#include "numeric/int8.hpp"

namespace octavo::cpu {
namespace {

/// One thread's row of values, from any source.
class Row {
 public:
  Row(std::int64_t cols, const RowKernels& kernels)
      : kernels_(kernels),
        memory_(2 * cols),
        values_(memory_.data(), cols),
        other_(memory_.data() + cols, cols) {}

  std::span<const float> values() const { return values_; }
  ConstMatrix matrix() const { return {values_.data(), DType::fp32, 1, std::ssize(values_)}; }

  void compute(const ConstMatrix& x, std::int64_t row) { kernels_.load(x, {row}, values_); }

  void compute(const Gating& source, std::int64_t row) {
    compute(source.gate_up, row);
    kernels_.gate(values_, other(source.gate_up, {row, std::ssize(values_)}).data(), source.limit);
  }

  /// Updates the residual too.
  void compute(const Norming& source, std::int64_t row) {
    compute(source.x, row);
    if (source.residual.data != nullptr) {
      std::ranges::transform(other(source.residual, {row}), values_, values_.begin(), std::plus());
      kernels_.store(source.residual, {row}, values_);
      compute(source.residual, row);  // As it was rounded.
    }
    const float factor =
        inverse_rms(kernels_.sum_of_squares(values_), source.x.cols, source.epsilon);
    std::ranges::transform(values_, other(source.weight, {}), values_.begin(),
                           [=](float value, float weight) { return value * factor * weight; });
  }

 private:
  std::span<const float> other(const ConstMatrix& matrix, At at) {
    kernels_.load(matrix, at, other_);
    return other_;
  }

  const RowKernels& kernels_;
  Scratch<float> memory_;
  std::span<float> values_;
  std::span<float> other_;
};

/// Calls `visit(values, row)` for each row of `codes`, with a `Row` to compute it in.
void for_each_row(const Matrix& codes, const Host& host, const auto& visit) {
  for_each_range(host.executor, codes.rows, codes.cols, [&](std::int64_t first, std::int64_t end) {
    Row values(codes.cols, host.kernels.rows);
    for (std::int64_t row = first; row < end; ++row) visit(values, row);
  });
}

void to_fp8(const auto& step, Row& values, std::int64_t row, const Host& host) {
  values.compute(step.source, row);
  quantize_row(values.matrix(), step.out, row, step.options, host.kernels.rows);
}

/// An empty run may have no memory to point at.
void to_int8(const Run& run, float floor, const Int8Rows& out, std::int64_t row,
             const RowKernels& kernels) {
  const float amax = run.count > 0 ? kernels.amax(run, 0) : 0;
  float scale = int8::row_scale(amax, floor, out.scales.dtype);
  kernels.store(out.scales, {row}, {&scale, 1});
  kernels.load(out.scales, {row}, {&scale, 1});  // As it was rounded.
  if (run.count > 0) kernels.encode(run, scale, out.codes, {row});
  if (out.sums.data == nullptr) return;
  std::int64_t codes = 0;
  for (std::int64_t col = 0; col < run.count; ++col) {
    codes += *element<std::int8_t>(out.codes, row, col);
  }
  const float sum = int8::row_sum(codes, scale);
  kernels.store(out.sums, {row}, {&sum, 1});
}

template <class Source>
void to_int8(const Int8Step<Source>& step, const Host& host) {
  const RowKernels& kernels = host.kernels.rows;
  const Int8Rows& out = step.out;
  const std::int64_t cols = out.codes.cols;
  for_each_row(out.codes, host, [&](Row& values, std::int64_t row) {
    if constexpr (std::is_same_v<Source, ConstMatrix>) {
      to_int8({step.source, {row}, cols}, step.floor, out, row, kernels);
    } else {
      if (cols > 0) values.compute(step.source, row);
      to_int8({values.matrix(), {}, cols}, step.floor, out, row, kernels);
    }
  });
}

}  // namespace

void run(const SiluMulStep& step, const Host& host) {
  for_each_row(step.out.codes, host, [&](Row& values, std::int64_t row) {
    if (step.wants(row)) to_fp8(step, values, row, host);
  });
}

void run(const RmsNormStep& step, const Host& host) {
  for_each_row(step.out.codes, host,
               [&](Row& values, std::int64_t row) { to_fp8(step, values, row, host); });
}

void run(const Int8Step<ConstMatrix>& step, const Host& host) { to_int8(step, host); }
void run(const Int8Step<Gating>& step, const Host& host) { to_int8(step, host); }
void run(const Int8Step<Norming>& step, const Host& host) { to_int8(step, host); }

}  // namespace octavo::cpu

#include "octavo/linear.hpp"

#include <algorithm>
#include <cstdint>
#include <memory>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "ops/matmul.hpp"
#include "ops/quantize.hpp"
#include "ops/target.hpp"
#include "ops/validate.hpp"

namespace octavo {
namespace {

constexpr std::int64_t kWorkspaceLimit = 32'000'000;
constexpr std::int64_t kAlignment = 128;  // Rows of codes start on cache lines, as TMA likes them.

/// Quantised activations in the workspace. Tall inputs pass through it in several batches.
class Scratch {
 public:
  Scratch(const ConstMatrix& x, const Block& weight_block)
      : cols_(x.cols),
        block_cols_(std::min(weight_block.cols, std::max<std::int64_t>(x.cols, 1))),
        code_stride_(round_up(x.cols, kAlignment)),
        row_bytes_(code_stride_ + ceil_div(cols_, block_cols_) * size_of(DType::fp32)),
        rows_(batch_rows(x.rows, row_bytes_)) {}

  std::int64_t rows() const { return rows_; }
  std::size_t bytes() const { return rows_ * row_bytes_ + kAlignment; }

  Quantized place(std::span<std::byte> workspace, std::int64_t rows) const {
    void* codes = workspace.data();
    std::size_t space = workspace.size();
    std::align(kAlignment, rows * row_bytes_, codes, space);
    void* scales = static_cast<std::byte*>(codes) + rows * code_stride_;
    return {.codes = {codes, DType::fp8, rows, cols_, code_stride_},
            .scales = {scales, DType::fp32, rows, ceil_div(cols_, block_cols_)},
            .block = {1, block_cols_}};
  }

 private:
  /// Batches of about equal height, in whole tiles of the tallest kernel where that is possible.
  static std::int64_t batch_rows(std::int64_t rows, std::int64_t row_bytes) {
    constexpr std::int64_t kTallestTile = 256;
    if (rows * row_bytes + kAlignment <= kWorkspaceLimit || rows == 0) return rows;
    const std::int64_t most = std::max<std::int64_t>((kWorkspaceLimit - kAlignment) / row_bytes, 1);
    if (most < kTallestTile) return most;
    const std::int64_t batches = ceil_div(rows, most - most % kTallestTile);
    return round_up(ceil_div(rows, batches), kTallestTile);
  }

  std::int64_t cols_;
  std::int64_t block_cols_;
  std::int64_t code_stride_;
  std::int64_t row_bytes_;
  std::int64_t rows_;
};

Scratch checked_scratch(const ConstMatrix& x, const ConstQuantized& weight) {
  ops::check_floats({"x"}, x);
  ops::check_block({"weight", "block"}, weight.block);
  return {x, weight.block};
}

}  // namespace

std::size_t linear_workspace_bytes(const ConstMatrix& x, const ConstQuantized& weight) {
  return checked_scratch(x, weight).bytes();
}

void linear(const ConstMatrix& x, const ConstQuantized& weight, const Matrix& out,
            std::span<std::byte> workspace, const MatmulOptions& options, const Context& context) {
  const Scratch scratch = checked_scratch(x, weight);
  MatmulProblem problem = ops::check_layer(x.rows, x.cols, "weight", weight, out, options);
  ops::check_writable({"out"}, out, {{{"x"}, x}});
  ops::check_workspace(workspace, scratch.bytes(),
                       {{{"x"}, x},
                        {{"weight", "codes"}, weight.codes},
                        {{"weight", "scales"}, weight.scales},
                        {{"bias"}, problem.bias},
                        {{"out"}, out}});

  const Target target = ops::target_of(context);
  for (std::int64_t first = 0; first < x.rows; first += scratch.rows()) {
    const std::int64_t rows = std::min(scratch.rows(), x.rows - first);
    const Quantized activations = scratch.place(workspace, rows);
    ops::run_quantize(slice_rows(x, first, rows), activations, {}, target, context);
    problem.a = activations;
    problem.out = slice_rows(out, first, rows);
    ops::run_plan(problem, plan::best_plan(problem, target), context);
  }
}

}  // namespace octavo

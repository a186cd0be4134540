#include "octavo/linear.hpp"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "octavo/w4a8.hpp"
#include "ops/matmul.hpp"
#include "ops/quantize.hpp"
#include "ops/steps.hpp"
#include "ops/target.hpp"
#include "ops/validate.hpp"

namespace octavo {
namespace {

constexpr std::int64_t kWorkspaceLimit = 32'000'000;
constexpr std::int64_t kAlignment = 128;  // Rows of codes start on cache lines, as TMA likes them.

/// Quantised activations in the workspace. Tall inputs pass through it in several batches.
class Scratch {
 public:
  /// Each row has this many fp32 values beside its codes.
  Scratch(const ConstMatrix& x, std::int64_t floats)
      : cols_(x.cols),
        floats_(floats),
        code_stride_(round_up(x.cols, kAlignment)),
        row_bytes_(code_stride_ + floats * size_of(DType::fp32)),
        rows_(batch_rows(x.rows, row_bytes_)) {}

  std::int64_t rows() const { return rows_; }
  std::size_t bytes() const { return rows_ * row_bytes_ + kAlignment; }

  /// The codes, and the floats.
  std::pair<Matrix, Matrix> place(std::span<std::byte> workspace, std::int64_t rows,
                                  DType dtype) const {
    void* codes = workspace.data();
    std::size_t space = workspace.size();
    std::align(kAlignment, rows * row_bytes_, codes, space);
    void* floats = static_cast<std::byte*>(codes) + rows * code_stride_;
    return {{codes, dtype, rows, cols_, code_stride_}, {floats, DType::fp32, rows, floats_}};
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
  std::int64_t floats_;
  std::int64_t code_stride_;
  std::int64_t row_bytes_;
  std::int64_t rows_;
};

Scratch checked_scratch(const ConstMatrix& x, const ConstQuantized& weight) {
  ops::check_floats({"x"}, x);
  ops::check_block({"weight", "block"}, weight.block);
  return {x, ceil_div(x.cols, weight.block.cols)};
}

/// Room for a scale and a sum.
Scratch checked_scratch(const ConstMatrix& x, const Int4Weight& /*weight*/) {
  ops::check_floats({"x"}, x);
  return {x, 2};
}

/// A quantiser admits the next kernel only once all earlier work has finished. So the weights are
/// as good as constant.
void run_after_quantizer(auto problem, const plan::MatmulPlan& plan, const Context& context) {
  problem.constant_weights = true;
  ops::run_plan(problem, plan, context);
}

/// Quantises a batch into the workspace, as the problem's activations, and multiplies it.
void run_batch(MatmulProblem& problem, const ConstMatrix& x, const Scratch& scratch,
               std::span<std::byte> workspace, const Target& target, const Context& context) {
  const auto [codes, scales] = scratch.place(workspace, x.rows, DType::fp8);
  const Quantized activations{codes, scales, {1, problem.b.block.cols}};
  problem.a = activations;
  const plan::MatmulPlan plan = plan::best_plan(problem, target);
  if (activations.block.cols == plan::kBlockK && plan::can_quantize(plan, x)) {
    gpu::linear_sm90(x, problem, plan, context);
    return;
  }
  ops::run_quantize(x, activations, {}, target, context);
  run_after_quantizer(problem, plan, context);
}

void run_batch(W4A8Problem& problem, const ConstMatrix& x, const Scratch& scratch,
               std::span<std::byte> workspace, const Target& target, const Context& context) {
  const auto [codes, floats] = scratch.place(workspace, x.rows, DType::int8);
  auto* scales = static_cast<float*>(floats.data);
  Int8Rows activations{codes, {scales, DType::fp32, x.rows, 1}};
  if (problem.b.zeros.data != nullptr) activations.sums = {scales + x.rows, DType::fp32, x.rows, 1};
  problem.a = activations;
  const plan::MatmulPlan plan = plan::best_plan(problem, target);
  if (plan::can_quantize(plan, x)) {
    gpu::linear_sm90(x, problem, plan, context);
    return;
  }
  ops::run_step(Int8Step<ConstMatrix>{x, activations, Int8Options{}.floor}, target, context);
  run_after_quantizer(problem, plan, context);
}

void run_linear(const ConstMatrix& x, const auto& weight, const Matrix& out,
                std::span<std::byte> workspace, const MatmulOptions& options,
                const Context& context) {
  const Scratch scratch = checked_scratch(x, weight);
  auto problem = ops::check_layer(x.rows, x.cols, "weight", weight, out, options);
  ops::check_writable({"out"}, out, {{{"x"}, x}});
  ops::check_workspace(workspace, scratch.bytes(),
                       {{{"x"}, x}, {{"bias"}, problem.bias}, {{"out"}, out}});
  const ConstMatrix used{workspace.data(), DType::int8, 1,
                         static_cast<std::int64_t>(scratch.bytes())};
  ops::check_apart({{"workspace"}, used}, "weight", weight);

  const Target target = ops::target_of(context);
  for (std::int64_t first = 0; first < x.rows; first += scratch.rows()) {
    const std::int64_t rows = std::min(scratch.rows(), x.rows - first);
    problem.out = slice_rows(out, first, rows);
    run_batch(problem, slice_rows(x, first, rows), scratch, workspace, target, context);
  }
}

}  // namespace

std::size_t linear_workspace_bytes(const ConstMatrix& x, const ConstQuantized& weight) {
  return checked_scratch(x, weight).bytes();
}

std::size_t linear_workspace_bytes(const ConstMatrix& x, const Int4Weight& weight) {
  return checked_scratch(x, weight).bytes();
}

void linear(const ConstMatrix& x, const ConstQuantized& weight, const Matrix& out,
            std::span<std::byte> workspace, const MatmulOptions& options, const Context& context) {
  run_linear(x, weight, out, workspace, options, context);
}

void linear(const ConstMatrix& x, const Int4Weight& weight, const Matrix& out,
            std::span<std::byte> workspace, const MatmulOptions& options, const Context& context) {
  run_linear(x, weight, out, workspace, options, context);
}

}  // namespace octavo

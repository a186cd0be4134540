#include "ops/linear.hpp"

#include <algorithm>
#include <cstdint>
#include <iterator>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "octavo/linear.hpp"
#include "ops/quantize.hpp"
#include "ops/steps.hpp"
#include "ops/target.hpp"

namespace octavo {
namespace ops {
namespace {

/// FP8 rows have a scale for each block, and INT8 rows a scale and a sum.
Scratch scratch_for(const ConstMatrix& x, const Weights& weights) {
  const bool has_sums = format::description_of(weights.format).byte_tokens == DType::int8;
  return {x, has_sums ? 2 : ceil_div(x.cols, weights.block.cols)};
}

Problem check_linear(const ConstMatrix& x, const Weight& weight, const Matrix& out,
                     const MatmulOptions& options) {
  const Weights weights = check_matrix("weight", weight);
  return check_problem("x", check_tokens(x, weights), "weight", weights, out, options);
}

/// These lie in the workspace, which the layer may write.
Matrix writable(const ConstMatrix& matrix) {
  return {const_cast<void*>(matrix.data),
          matrix.dtype,
          matrix.rows,
          matrix.cols,
          matrix.row_stride,
          matrix.col_stride};
}

}  // namespace

std::size_t Linear::workspace_bytes(const ConstMatrix& x, const Weight& weight,
                                    const MatmulOptions& options) {
  check_floats({"x"}, x);
  const Weights& weights = weight.parts();
  check_block({"weight", "block"}, weights.block);
  const bool may_quantize = options.input_format ? options.input_format != InputFormat::none
                                                 : !format::has_records(weights);
  return may_quantize ? scratch_for(x, weights).bytes() : 0;
}

Linear::Linear(const ConstMatrix& x, const Weight& weight, const Matrix& out,
               const MatmulOptions& options, const Context& context, Unasked unasked)
    : plain_(check_linear(x, weight, out, options)),
      type_(permitted_type(options.input_format, plain_.b)),
      must_quantize_(unasked == Unasked::quantize && !options.input_format),
      scratch_(scratch_for(x, plain_.b)),
      context_(context),
      target_(target_of(context)) {}

Problem Linear::quantized(std::int64_t first_row, std::span<std::byte> workspace) const {
  const std::int64_t rows = std::min(scratch_.rows(), plain_.m() - first_row);
  const auto [codes, floats] = scratch_.place(workspace, rows, type_.value_or(DType::fp8));
  Problem batch = plain_;
  batch.out = slice_rows(plain_.out, first_row, rows);
  batch.a = {{codes, floats, plain_.a.block}, {}, slice_rows(plain_.a.codes, first_row, rows)};
  if (codes.dtype == DType::int8) {
    batch.a.scales = {floats.data, DType::fp32, rows, 1};
    if (plain_.b.zeros.data != nullptr && floats.data != nullptr) {
      batch.a.sums = {static_cast<float*>(floats.data) + rows, DType::fp32, rows, 1};
    }
  }
  return batch;
}

bool Linear::has_choice() const {
  return type_ && !must_quantize_ && is_gpu(target_.backend) && plain_.m() > 0;
}

bool Linear::quantizes() const {
  if (!has_choice()) return type_.has_value();
  Problem plain = plain_;
  Problem batch = quantized(0);
  if (plain_.batch_invariant) {
    // Choose as for a middling batch of well-laid rows, whatever this one is.
    constexpr std::int64_t kRows = 256;
    const auto middling = [](const ConstMatrix& rows) {
      return ConstMatrix{nullptr, rows.dtype, kRows, rows.cols, round_up(rows.cols, 16)};
    };
    plain.a.codes = batch.a.source = middling(plain.a.codes);
    batch.a.codes = middling(batch.a.codes);
  }
  const float batches = static_cast<float>(plain.m()) / static_cast<float>(batch.m());
  return batches * plan::best_plan(batch, target_).microseconds() <=
         plan::best_plan(plain, target_).microseconds();
}

plan::Plan Linear::best_plan() const {
  return plan::best_plan(quantizes() ? quantized(0) : plain_, target_);
}

std::vector<plan::Plan> Linear::plain_plans() const {
  if (type_ && !has_choice()) return {};
  return plan::all_plans(plan::Request::of(plain_, target_));
}

std::vector<plan::Plan> Linear::all_plans() const {
  std::vector<plan::Plan> plans = plain_plans();
  if (type_) {
    std::ranges::copy(plan::all_plans(plan::Request::of(quantized(0), target_)),
                      std::back_inserter(plans));
  }
  return plans;
}

void Linear::run_batch(Problem batch, const plan::Plan& plan) const {
  if (!plan.quantizes()) {
    const Tokens& a = batch.a;
    if (a.codes.dtype == DType::int8) {
      const Int8Rows rows{writable(a.codes), writable(a.scales), writable(a.sums)};
      run_step(Int8Step<ConstMatrix>{a.source, rows, Int8Options{}.floor}, target_, context_);
    } else {
      run_quantize(a.source, {writable(a.codes), writable(a.scales), a.block}, {}, target_,
                   context_);
    }
    // A quantiser admits the next kernel only once all earlier work has finished. So the weights
    // are as good as constant.
    batch.constant_weights = true;
  }
  run_plan(batch, plan, context_);
}

void Linear::run(std::span<std::byte> workspace, std::int64_t forced) const {
  const auto plan_for = [&](const Problem& problem) {
    return forced >= 0 ? all_plans().at(forced) : plan::best_plan(problem, target_);
  };
  // The caller's mistake is reported even where these rows happen to need no workspace.
  if (type_) {
    check_workspace(workspace, scratch_.bytes(),
                    {{{"x"}, plain_.a.codes}, {{"bias"}, plain_.bias}, {{"out"}, plain_.out}});
    check_apart(as_named(workspace.first(scratch_.bytes())), "weight", plain_.b);
  }
  if (forced >= 0 ? forced < std::ssize(plain_plans()) : !quantizes()) {
    run_plan(plain_, plan_for(plain_), context_);
    return;
  }
  if (forced >= 0 && scratch_.rows() < plain_.m())
    refuse({"x"}, "expected one batch for a forced plan");
  for (std::int64_t first = 0; first < plain_.m(); first += scratch_.rows()) {
    const Problem batch = quantized(first, workspace);
    run_batch(batch, plan_for(batch));
  }
}

}  // namespace ops

std::size_t linear_workspace_bytes(const ConstMatrix& x, const Weight& weight,
                                   const MatmulOptions& options) {
  return ops::Linear::workspace_bytes(x, weight, options);
}

std::size_t linear_workspace_bytes(const ConstMatrix& x, const ConstQuantized& weight) {
  return linear_workspace_bytes(x, Weight::fp8(weight));
}

std::size_t linear_workspace_bytes(const ConstMatrix& x, const Int4Weight& weight) {
  return linear_workspace_bytes(x, Weight::qserve(weight));
}

void linear(const ConstMatrix& x, const Weight& weight, const Matrix& out,
            std::span<std::byte> workspace, const MatmulOptions& options, const Context& context) {
  ops::Linear(x, weight, out, options, context, ops::Unasked::choose).run(workspace);
}

void linear(const ConstMatrix& x, const ConstQuantized& weight, const Matrix& out,
            std::span<std::byte> workspace, const MatmulOptions& options, const Context& context) {
  ops::Linear(x, Weight::fp8(weight), out, options, context, ops::Unasked::quantize).run(workspace);
}

void linear(const ConstMatrix& x, const Int4Weight& weight, const Matrix& out,
            std::span<std::byte> workspace, const MatmulOptions& options, const Context& context) {
  ops::Linear(x, Weight::qserve(weight), out, options, context, ops::Unasked::quantize)
      .run(workspace);
}

std::string explain_linear(const ConstMatrix& x, const Weight& weight, const Matrix& out,
                           const MatmulOptions& options, const Context& context) {
  return describe(ops::Linear(x, weight, out, options, context, ops::Unasked::choose).best_plan());
}

}  // namespace octavo

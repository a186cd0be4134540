#include "ops/moe.hpp"

#include <algorithm>
#include <cstdint>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "ops/grouped.hpp"
#include "ops/steps.hpp"
#include "ops/target.hpp"

namespace octavo {
namespace ops {
namespace {

/// More tokens pass through in batches. That bounds the workspace, and the sort that every block of
/// the dispatch repeats. By then, rereading the weights costs little.
constexpr std::int64_t kMostRows = 1 << 16;
constexpr std::int64_t kAlignment = 128;  // Rows start on cache lines, as TMA likes them.
/// Under `batch_invariant`, the inputs' type is chosen as for this batch, whatever the real one is.
constexpr std::int64_t kMiddlingRowsPerExpert = 64;

/// Hands out pieces of the workspace. With no memory it only measures them.
class Carver {
 public:
  explicit Carver(std::byte* memory) : memory_(memory) {}

  std::int64_t used() const { return used_; }

  std::byte* take(std::int64_t bytes) {
    std::byte* piece = memory_ != nullptr ? memory_ + used_ : nullptr;
    used_ += round_up(bytes, kAlignment);
    return piece;
  }

  std::int32_t* indices(std::int64_t count) {
    return reinterpret_cast<std::int32_t*>(take(count * size_of(DType::int32)));
  }

  Matrix matrix(DType dtype, std::int64_t rows, std::int64_t cols) {
    const std::int64_t stride = round_up(cols, kAlignment / size_of(dtype));
    return {take(rows * stride * size_of(dtype)), dtype, rows, cols, stride};
  }

  /// The inputs for `weights`. Only FP8 ones have scales.
  Quantized inputs(DType dtype, std::int64_t rows, const Weights& weights) {
    Quantized result{matrix(dtype, rows, weights.cols), {}, {1, weights.block.cols}};
    if (dtype == DType::fp8) {
      const std::int64_t blocks = weights.scales.cols;
      result.scales = {take(rows * blocks * size_of(DType::fp32)), DType::fp32, rows, blocks};
    }
    return result;
  }

 private:
  std::byte* memory_;
  std::int64_t used_ = 0;
};

}  // namespace

Moe::Moe(const ConstMatrix& x, const Routing& routing, const Weight& gate_up, const Weight& down,
         const MoeOptions& options, const Context& context, Unasked unasked)
    : x_(x),
      routing_(routing),
      context_(context),
      first_expert_(options.first_expert),
      limit_(check_limit(options.limit)),
      gate_up_{check_experts("gate_up", gate_up, options.matmul)},
      down_{check_experts("down", down, options.matmul)} {
  check_shapes();
  target_ = target_of(context);
  // No batch has so many values that a kernel's block index could overflow.
  const std::int64_t most = std::min(kMostRows / std::max<std::int64_t>(routing.ids.cols, 1),
                                     kMaxExtent / std::max<std::int64_t>(x.cols, 1));
  batch_ = ceil_div(x.rows, std::max<std::int64_t>(ceil_div(x.rows, most), 1));
  gate_up_.inputs.codes.dtype = input_type(gate_up_.problem, options, unasked);
  down_.inputs.codes.dtype = input_type(down_.problem, options, unasked);
  bytes_ = place(nullptr) + kAlignment;
}

void Moe::run(const Matrix& out, std::span<std::byte> workspace) {
  check_typed({"out"}, out, x_.dtype);
  check_shape({"out"}, out, x_.rows, x_.cols);
  check_apart({{"out"}, out});
  check_workspace(workspace, bytes_, {{{"out"}, out}});
  check_apart(as_named(workspace.first(bytes_)));
  if (is_empty(out)) return;
  place(workspace.data() + (0 - reinterpret_cast<std::uintptr_t>(workspace.data())) % kAlignment);
  for (std::int64_t first = 0; first < out.rows; first += batch_) {
    run_batch(first, slice_rows(out, first, std::min(batch_, out.rows - first)));
  }
}

void Moe::check_shapes() const {
  const Problem& gate_up = gate_up_.problem;
  const Problem& down = down_.problem;
  check_floats({"x"}, x_);
  check_indices({"expert_ids"}, routing_.ids);
  check_shape({"expert_ids"}, routing_.ids, x_.rows, routing_.ids.cols);
  if (routing_.ids.cols > plan::kMaxExperts) {
    refuse({"expert_ids"}, "expected at most ", plan::kMaxExperts, " choices, got ",
           routing_.ids.cols);
  }
  check_floats({"expert_weights"}, routing_.weights);
  check_shape({"expert_weights"}, routing_.weights, x_.rows, routing_.ids.cols);
  check_depth("gate_up", gate_up.b, x_.cols);
  if (gate_up.n() % 2 != 0)
    refuse({"gate_up"}, "expected an even number of rows, got ", gate_up.n());
  check_shape({"down"}, {nullptr, DType::int8, down.n(), down.k()}, x_.cols, gate_up.n() / 2);
  if (down.experts() != gate_up.experts()) {
    refuse({"down"}, "expected ", gate_up.experts(), " experts like gate_up, got ", down.experts());
  }
  if (first_expert_ < 0) refuse({"first_expert"}, "expected 0 or more, got ", first_expert_);
}

void Moe::check_apart(const NamedMatrix& written) const {
  check_writable(
      written.name, written.matrix,
      {{{"x"}, x_}, {{"expert_ids"}, routing_.ids}, {{"expert_weights"}, routing_.weights}});
  ops::check_apart(written, "gate_up", gate_up_.problem.b);
  ops::check_apart(written, "down", down_.problem.b);
}

DType Moe::input_type(Problem problem, const MoeOptions& options, Unasked unasked) const {
  // The layer's steps have no INT8 quantiser, and a permission need not be used.
  if (permitted_type(options.input_format, problem.b) != DType::fp8) return x_.dtype;
  const bool is_promised = unasked == Unasked::quantize && !options.input_format;
  if (is_promised || !is_gpu(target_.backend)) return DType::fp8;
  // The same steps run either way, so only the matmul's time counts.
  const std::int64_t rows = problem.batch_invariant ? kMiddlingRowsPerExpert * problem.experts()
                                                    : batch_ * routing_.ids.cols;
  const auto microseconds = [&](DType type) {
    problem.a = {Carver(nullptr).inputs(type, rows, problem.b)};
    return plan::best_plan(problem, target_).microseconds();
  };
  return microseconds(DType::fp8) <= microseconds(x_.dtype) ? DType::fp8 : x_.dtype;
}

std::int64_t Moe::place(std::byte* memory) {
  const std::int64_t rows = batch_ * routing_.ids.cols;
  const std::int64_t experts = gate_up_.problem.experts();
  Carver carver(memory);
  rows_ = carver.indices(rows);
  offsets_ = carver.indices(experts + 1);
  down_.inputs = carver.inputs(down_.inputs.codes.dtype, rows, down_.problem.b);
  // The last products take the place of what only the first matmul needed.
  Carver reuser = carver;
  gate_up_.inputs = carver.inputs(gate_up_.inputs.codes.dtype, rows, gate_up_.problem.b);
  gate_up_.problem.out = carver.matrix(x_.dtype, rows, gate_up_.problem.n());
  down_.problem.out = reuser.matrix(x_.dtype, rows, x_.cols);
  if (reuser.used() > carver.used()) carver = reuser;

  for (Projection* each : {&gate_up_, &down_}) {
    each->problem.a = {each->inputs};
    each->problem.groups = Groups::offsets({offsets_, DType::int32, 1, experts + 1});
    each->plan = plan::best_plan(each->problem, target_);
  }
  matmul_workspace_ = carver.take(static_cast<std::int64_t>(
      std::max(gate_up_.plan.workspace_bytes(), down_.plan.workspace_bytes())));
  return carver.used();
}

void Moe::run_batch(std::int64_t first, const Matrix& out) const {
  const int experts = gate_up_.problem.experts();
  if (routing_.ids.cols > 0) {
    run_step(DispatchStep{.x = slice_rows(x_, first, out.rows),
                          .ids = slice_rows(routing_.ids, first, out.rows),
                          .first_expert = first_expert_,
                          .experts = experts,
                          .out = gate_up_.inputs,
                          .offsets = offsets_,
                          .rows = rows_},
             target_, context_);
  }
  run_plan(gate_up_.problem, gate_up_.plan, context_, matmul_workspace_);
  if (!is_empty(gate_up_.problem.out)) {
    // The last offset is the number of rows that local experts have.
    run_step(SiluMulStep{.source = {gate_up_.problem.out, limit_},
                         .out = down_.inputs,
                         .counts = {offsets_ + experts, DType::int32, 1, 1},
                         .options = {}},
             target_, context_);
  }
  run_plan(down_.problem, down_.plan, context_, matmul_workspace_);
  run_step(CombineStep{.products = down_.problem.out,
                       .rows = rows_,
                       .weights = slice_rows(routing_.weights, first, out.rows),
                       .out = out},
           target_, context_);
}

}  // namespace ops

std::size_t moe_workspace_bytes(const ConstMatrix& x, const Routing& routing, const Weight& gate_up,
                                const Weight& down, const MoeOptions& options,
                                const Context& context) {
  return ops::Moe(x, routing, gate_up, down, options, context, ops::Unasked::choose)
      .workspace_bytes();
}

std::size_t moe_workspace_bytes(const ConstMatrix& x, const Routing& routing,
                                const Experts& gate_up, const Experts& down,
                                const MoeOptions& options, const Context& context) {
  return ops::Moe(x, routing, ops::weight_of(gate_up), ops::weight_of(down), options, context,
                  ops::Unasked::quantize)
      .workspace_bytes();
}

void moe(const ConstMatrix& x, const Routing& routing, const Weight& gate_up, const Weight& down,
         const Matrix& out, std::span<std::byte> workspace, const MoeOptions& options,
         const Context& context) {
  ops::Moe(x, routing, gate_up, down, options, context, ops::Unasked::choose).run(out, workspace);
}

void moe(const ConstMatrix& x, const Routing& routing, const Experts& gate_up, const Experts& down,
         const Matrix& out, std::span<std::byte> workspace, const MoeOptions& options,
         const Context& context) {
  ops::Moe(x, routing, ops::weight_of(gate_up), ops::weight_of(down), options, context,
           ops::Unasked::quantize)
      .run(out, workspace);
}

}  // namespace octavo

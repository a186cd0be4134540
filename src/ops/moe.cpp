#include "octavo/moe.hpp"

#include <algorithm>
#include <cstdint>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "ops/matmul.hpp"
#include "ops/steps.hpp"
#include "ops/target.hpp"

namespace octavo {
namespace {

/// More tokens pass through in batches. That bounds the workspace, and the sort that every block of
/// the dispatch repeats. By then, rereading the weights costs little.
constexpr std::int64_t kMostRows = 1 << 16;
constexpr std::int64_t kAlignment = 128;  // Rows start on cache lines, as TMA likes them.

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

  /// The activations for `weight`.
  Quantized quantized(std::int64_t rows, const ConstQuantized& weight) {
    const std::int64_t blocks = weight.scales.cols;
    return {.codes = matrix(DType::fp8, rows, weight.codes.cols),
            .scales = {take(rows * blocks * size_of(DType::fp32)), DType::fp32, rows, blocks},
            .block = {1, weight.block.cols}};
  }

 private:
  std::byte* memory_;
  std::int64_t used_ = 0;
};

/// The result has no activations, groups or output yet.
Problem check_experts(std::string_view name, const Weight& experts, const GroupedOptions& options) {
  ops::check_max_sms(options.max_sms);
  return {.a = {},
          .b = ops::check_stack(name, experts),
          .out = {},
          .bias = {},
          .batch_invariant = options.batch_invariant,
          .max_sms = options.max_sms};
}

/// The layer's five launches, with their intermediate results placed in the workspace.
class Layer {
 public:
  Layer(const ConstMatrix& x, const Routing& routing, const Weight& gate_up, const Weight& down,
        const MoeOptions& options, const Context& context)
      : x_(x),
        routing_(routing),
        context_(context),
        first_expert_(options.first_expert),
        limit_(ops::check_limit(options.limit)),
        first_(check_experts("gate_up", gate_up, options.matmul)),
        second_(check_experts("down", down, options.matmul)) {
    check_shapes();
    target_ = ops::target_of(context);
    // No batch has so many values that a kernel's block index could overflow.
    const std::int64_t most = std::min(kMostRows / std::max<std::int64_t>(routing.ids.cols, 1),
                                       kMaxExtent / std::max<std::int64_t>(x.cols, 1));
    batch_ = ceil_div(x.rows, std::max<std::int64_t>(ceil_div(x.rows, most), 1));
    bytes_ = place(nullptr) + kAlignment;
  }

  std::size_t workspace_bytes() const { return bytes_; }

  void check_apart(const ops::NamedMatrix& written) const {
    ops::check_writable(
        written.name, written.matrix,
        {{{"x"}, x_}, {{"expert_ids"}, routing_.ids}, {{"expert_weights"}, routing_.weights}});
    ops::check_apart(written, "gate_up", first_.b);
    ops::check_apart(written, "down", second_.b);
  }

  void run(const Matrix& out, std::byte* workspace) {
    place(workspace + (0 - reinterpret_cast<std::uintptr_t>(workspace)) % kAlignment);
    for (std::int64_t first = 0; first < out.rows; first += batch_) {
      run_batch(first, slice_rows(out, first, std::min(batch_, out.rows - first)));
    }
  }

 private:
  void check_shapes() const {
    ops::check_floats({"x"}, x_);
    ops::check_indices({"expert_ids"}, routing_.ids);
    ops::check_shape({"expert_ids"}, routing_.ids, x_.rows, routing_.ids.cols);
    if (routing_.ids.cols > plan::kMaxExperts) {
      ops::refuse({"expert_ids"}, "expected at most ", plan::kMaxExperts, " choices, got ",
                  routing_.ids.cols);
    }
    ops::check_floats({"expert_weights"}, routing_.weights);
    ops::check_shape({"expert_weights"}, routing_.weights, x_.rows, routing_.ids.cols);
    ops::check_depth("gate_up", first_.b, x_.cols);
    if (first_.n() % 2 != 0) {
      ops::refuse({"gate_up"}, "expected an even number of rows, got ", first_.n());
    }
    ops::check_shape({"down"}, second_.b.codes, x_.cols, first_.n() / 2);
    if (second_.experts() != first_.experts()) {
      ops::refuse({"down"}, "expected ", first_.experts(), " experts like gate_up, got ",
                  second_.experts());
    }
    if (first_expert_ < 0) {
      ops::refuse({"first_expert"}, "expected 0 or more, got ", first_expert_);
    }
  }

  /// Lays out the workspace and plans the matmuls. Returns the bytes used.
  std::int64_t place(std::byte* memory) {
    const std::int64_t rows = batch_ * routing_.ids.cols;
    Carver carver(memory);
    rows_ = carver.indices(rows);
    offsets_ = carver.indices(first_.experts() + 1);
    activations_ = carver.quantized(rows, second_.b);
    second_.a = {activations_};
    // The last products take the place of what only the first matmul needed.
    Carver reuser = carver;
    tokens_ = carver.quantized(rows, first_.b);
    first_.a = {tokens_};
    first_.out = carver.matrix(x_.dtype, rows, first_.n());
    second_.out = reuser.matrix(x_.dtype, rows, x_.cols);
    if (reuser.used() > carver.used()) carver = reuser;

    first_.groups = second_.groups =
        Groups::offsets({offsets_, DType::int32, 1, first_.experts() + 1});
    first_plan_ = plan::best_plan(first_, target_);
    second_plan_ = plan::best_plan(second_, target_);
    matmul_workspace_ = carver.take(static_cast<std::int64_t>(
        std::max(first_plan_.workspace_bytes(), second_plan_.workspace_bytes())));
    return carver.used();
  }

  void run_batch(std::int64_t first, const Matrix& out) const {
    if (routing_.ids.cols > 0) {
      run_step(DispatchStep{.x = slice_rows(x_, first, out.rows),
                            .ids = slice_rows(routing_.ids, first, out.rows),
                            .first_expert = first_expert_,
                            .experts = first_.experts(),
                            .out = tokens_,
                            .offsets = offsets_,
                            .rows = rows_});
    }
    ops::run_plan(first_, first_plan_, context_, matmul_workspace_);
    if (!is_empty(first_.out)) {
      // The last offset is the number of rows that local experts have.
      run_step(SiluMulStep{.source = {first_.out, limit_},
                           .out = activations_,
                           .counts = {offsets_ + first_.experts(), DType::int32, 1, 1},
                           .options = {}});
    }
    ops::run_plan(second_, second_plan_, context_, matmul_workspace_);
    run_step(CombineStep{.products = second_.out,
                         .rows = rows_,
                         .weights = slice_rows(routing_.weights, first, out.rows),
                         .out = out});
  }

  void run_step(const auto& step) const { ops::run_step(step, target_, context_); }

  ConstMatrix x_;
  Routing routing_;
  Context context_;
  std::int64_t first_expert_;
  float limit_;
  Problem first_;
  Problem second_;
  Target target_;
  std::int64_t batch_ = 0;
  std::size_t bytes_ = 0;

  plan::Plan first_plan_;
  plan::Plan second_plan_;
  std::int32_t* rows_ = nullptr;
  std::int32_t* offsets_ = nullptr;
  Quantized tokens_;
  Quantized activations_;
  std::byte* matmul_workspace_ = nullptr;
};

}  // namespace

std::size_t moe_workspace_bytes(const ConstMatrix& x, const Routing& routing,
                                const Experts& gate_up, const Experts& down,
                                const MoeOptions& options, const Context& context) {
  return Layer(x, routing, ops::weight_of(gate_up), ops::weight_of(down), options, context)
      .workspace_bytes();
}

void moe(const ConstMatrix& x, const Routing& routing, const Experts& gate_up, const Experts& down,
         const Matrix& out, std::span<std::byte> workspace, const MoeOptions& options,
         const Context& context) {
  Layer layer(x, routing, ops::weight_of(gate_up), ops::weight_of(down), options, context);
  ops::check_typed({"out"}, out, x.dtype);
  ops::check_shape({"out"}, out, x.rows, x.cols);
  layer.check_apart({{"out"}, out});
  ops::check_workspace(workspace, layer.workspace_bytes(), {{{"out"}, out}});
  layer.check_apart(ops::as_named(workspace.first(layer.workspace_bytes())));
  if (!is_empty(out)) layer.run(out, workspace.data());
}

}  // namespace octavo

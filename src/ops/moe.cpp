#include "ops/moe.hpp"

#include <algorithm>
#include <cstdint>

#include "cuda/moe/fused.hpp"
#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "ops/moe_in_steps.hpp"
#include "ops/target.hpp"
#include "plan/carver.hpp"
#include "plan/moe/fused.hpp"

namespace octavo {
namespace ops {
namespace {

/// More tokens pass through in batches. That bounds the workspace, and the sort that every block of
/// the dispatch repeats. By then, rereading the weights costs little.
constexpr std::int64_t kMostRows = 1 << 16;
/// Under `batch_invariant`, the inputs' type is chosen as for this batch, whatever the real one is.
constexpr std::int64_t kMiddlingRowsPerExpert = 64;

bool is_promised(std::optional<InputFormat> format, Unasked unasked) {
  return unasked == Unasked::quantize && !format;
}

std::size_t workspace_bytes_of(const MoeProblem& batch, const Target& target) {
  const auto fused = plan::fused_moe_for(batch, target);
  return fused ? plan::workspace_bytes(*fused, batch) : MoeInSteps(batch, target).workspace_bytes();
}

}  // namespace

Moe::Moe(const MoeInputs& x, const Routing& routing, const Weight& gate_up, const Weight& down,
         const MoeOptions& options, const Context& context, Unasked unasked)
    : whole_(check_moe(x, routing, gate_up, down, options)),
      context_(context),
      target_(target_of(context)),
      batch_(batch_size()) {
  const DType first = input_type(whole_.gate_up, options.input_format, unasked);
  whole_.gate_up.inputs = has_codes(whole_.x) ? DType::fp8 : first;
  whole_.down.inputs = input_type(whole_.down, options.input_format, unasked);
  whole_.must_quantize = first == DType::fp8 && is_promised(options.input_format, unasked);
  bytes_ = workspace_bytes_of(batch_at(0), target_);
  if (const std::int64_t rest = whole_.tokens() % batch_; rest > 0) {  // Its plans may differ.
    bytes_ = std::max(bytes_, workspace_bytes_of(batch_at(whole_.tokens() - rest), target_));
  }
  bytes_ += Carver::kAlignment;
}

void Moe::run(const Matrix& out, std::span<std::byte> workspace) const {
  check_written(whole_, out, workspace, bytes_);
  if (is_empty(out)) return;
  std::byte* const aligned =
      workspace.data() +
      (0 - reinterpret_cast<std::uintptr_t>(workspace.data())) % Carver::kAlignment;
  for (std::int64_t first = 0; first < whole_.tokens(); first += batch_) {
    MoeProblem batch = batch_at(first);
    batch.out = slice_rows(out, first * results_per_token(), batch.tokens() * results_per_token());
    if (const auto fused = plan::fused_moe_for(batch, target_)) {
      gpu::moe(batch, *fused, aligned, context_);
    } else {
      MoeInSteps(batch, target_).run(aligned, context_);
    }
  }
}

std::string Moe::describe() const {
  const auto fused = plan::fused_moe_for(batch_at(0), target_);
  return (fused ? plan::describe(*fused) : "steps") + " workspace=" + std::to_string(bytes_);
}

std::int64_t Moe::batch_size() const {
  const auto at_least_one = [](std::int64_t value) { return std::max<std::int64_t>(value, 1); };
  const std::int64_t tokens = at_least_one(whole_.tokens());
  // No batch has so many results that a kernel's block index could overflow.
  const std::int64_t most =
      std::min(kMostRows / at_least_one(whole_.top_k()),
               kMaxExtent / at_least_one(results_per_token() * whole_.hidden()));
  return ceil_div(tokens, ceil_div(tokens, at_least_one(most)));
}

DType Moe::input_type(Projection projection, std::optional<InputFormat> format,
                      Unasked unasked) const {
  const DType plain = has_codes(whole_.x) ? DType::bf16 : whole_.x.codes.dtype;
  const std::optional<DType> narrow = permitted_type(format, projection.weights);
  if (!narrow || projection.weights.cols == 0) return plain;
  // INT8 inputs take a launch of their own. Only packed weights, which have no other tuned kernel,
  // repay that.
  if (narrow == DType::int8 && !projection.operands().description().is_packed()) return plain;
  if (is_promised(format, unasked) || !is_gpu(target_.backend)) return *narrow;
  MoeProblem batch = batch_at(0);
  if (const auto type = plan::tiled::best_input_type(batch, target_)) return *type;
  if (batch.batch_invariant) {
    batch.x.codes.rows = kMiddlingRowsPerExpert * batch.choices.experts;
    batch.choices.ids.cols = 1;
  }
  const auto microseconds = [&](DType type) {
    projection.inputs = type;
    return MoeInSteps(batch, target_).microseconds(projection);
  };
  return microseconds(*narrow) <= microseconds(plain) ? *narrow : plain;
}

MoeProblem Moe::batch_at(std::int64_t first) const {
  const std::int64_t tokens = std::min(batch_, whole_.tokens() - first);
  MoeProblem batch = whole_;
  batch.x = slice_rows(whole_.x, first, tokens);
  batch.choices.ids = slice_rows(whole_.choices.ids, first, tokens);
  batch.choices.weights = slice_rows(whole_.choices.weights, first, tokens);
  return batch;
}

}  // namespace ops

std::size_t moe_workspace_bytes(const ConstMatrix& x, const Routing& routing, const Weight& gate_up,
                                const Weight& down, const MoeOptions& options,
                                const Context& context) {
  return ops::Moe(x, routing, gate_up, down, options, context, ops::Unasked::choose)
      .workspace_bytes();
}

std::size_t moe_workspace_bytes(const ConstQuantized& x, const Routing& routing,
                                const Weight& gate_up, const Weight& down,
                                const MoeOptions& options, const Context& context) {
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

void moe(const ConstQuantized& x, const Routing& routing, const Weight& gate_up, const Weight& down,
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

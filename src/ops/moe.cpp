#include "ops/moe.hpp"

#include <algorithm>
#include <cstdint>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "ops/carver.hpp"
#include "ops/moe_in_steps.hpp"
#include "ops/target.hpp"

namespace octavo {
namespace ops {
namespace {

/// More tokens pass through in batches. That bounds the workspace, and the sort that every block of
/// the dispatch repeats. By then, rereading the weights costs little.
constexpr std::int64_t kMostRows = 1 << 16;
/// Under `batch_invariant`, the inputs' type is chosen as for this batch, whatever the real one is.
constexpr std::int64_t kMiddlingRowsPerExpert = 64;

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
  bytes_ = MoeInSteps(batch_at(0), target_).workspace_bytes();
  if (const std::int64_t rest = whole_.tokens() % batch_; rest > 0) {  // Its plans may differ.
    bytes_ =
        std::max(bytes_, MoeInSteps(batch_at(whole_.tokens() - rest), target_).workspace_bytes());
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
    MoeInSteps(batch, target_).run(aligned, context_);
  }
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
  // The layer's steps have no INT8 quantiser, and a permission need not be used.
  if (permitted_type(format, projection.weights) != DType::fp8) return plain;
  const bool is_promised = unasked == Unasked::quantize && !format;
  if (is_promised || !is_gpu(target_.backend)) return DType::fp8;
  MoeProblem batch = batch_at(0);
  if (batch.batch_invariant) {
    batch.x.codes.rows = kMiddlingRowsPerExpert * batch.choices.experts;
    batch.choices.ids.cols = 1;
  }
  const auto microseconds = [&](DType type) {
    projection.inputs = type;
    return MoeInSteps(batch, target_).microseconds(projection);
  };
  return microseconds(DType::fp8) <= microseconds(plain) ? DType::fp8 : plain;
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

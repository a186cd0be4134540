#include "octavo/indexer.hpp"

#include <algorithm>
#include <cstdint>
#include <memory>

#include "ops/indexer_checks.hpp"
#include "ops/steps.hpp"
#include "ops/target.hpp"
#include "plan/carver.hpp"

namespace octavo::indexer {
namespace {

/// Selection scores some rows into the workspace, ranks them, and goes on to the next batch.
class Batches {
 public:
  explicit Batches(const Ranges& ranges) : cols_(ranges.max_length), rows_(ranges.rows()) {
    if (bytes() <= kLimit) return;
    const std::int64_t row_bytes = (bytes() - Carver::kAlignment) / rows_;
    const std::int64_t fitting = (kLimit - Carver::kAlignment) / row_bytes;
    const int ragged_unit = fitting >= kTallestGroup ? kTallestGroup : 1;
    const std::int64_t unit = ranges.starts.data != nullptr ? ragged_unit : ranges.tokens();
    const std::int64_t units = ceil_div(rows_, unit);
    const std::int64_t batches = ceil_div(units, std::max<std::int64_t>(fitting / unit, 1));
    rows_ = ceil_div(units, batches) * unit;
  }

  int rows() const { return static_cast<int>(rows_); }

  std::int64_t bytes() const {
    Carver carver(nullptr);
    carver.matrix(DType::int32, rows_, cols_);
    return carver.used() > 0 ? carver.used() + Carver::kAlignment : 0;
  }

  Matrix merits_in(std::span<std::byte> workspace) const {
    void* start = workspace.data();
    std::size_t space = workspace.size();
    std::align(Carver::kAlignment, 1, start, space);
    return Carver(static_cast<std::byte*>(start)).matrix(DType::int32, rows_, cols_);
  }

 private:
  static constexpr std::int64_t kLimit = 120'000'000;

  std::int64_t cols_;
  std::int64_t rows_;
};

ScoreStep check_selecting(const Queries& queries, const Keys& keys, const SelectOptions& options) {
  ScoreStep step = check_scoring(queries, keys);
  if (options.max_length) {
    if (*options.max_length < 0) {
      ops::refuse({"max_length"}, "expected at least 0, got ", *options.max_length);
    }
    step.ranges.max_length = clamp_index(*options.max_length, step.ranges.capacity);
  }
  return step;
}

Target aim(ScoreStep& step, const auto& options, const Context& context) {
  ops::check_max_sms(options.max_sms);
  const Target target = ops::target_of(context);
  step.batch_invariant = options.batch_invariant;
  step.backend = target.backend;
  step.sm_count = target.usable_sms(options.max_sms);
  return target;
}

}  // namespace

void score(const Queries& queries, const Keys& keys, const Matrix& out, const ScoreOptions& options,
           const Context& context) {
  ScoreStep step = check_scoring(queries, keys);
  ops::check_floats({"out"}, out);
  ops::check_shape({"out"}, out, queries.weights.rows, out.cols);
  check_apart({"out"}, out, step);
  const Target target = aim(step, options, context);
  check_values(step, context);
  step.out = out;
  step.by_key = options.by_key;
  int& limit = options.by_key ? step.ranges.capacity : step.ranges.max_length;
  limit = clamp_index(out.cols, limit);
  if (out.rows > 0 && limit > 0) ops::run_step(step, target, context);
}

std::size_t select_workspace_bytes(const Queries& queries, const Keys& keys,
                                   const SelectOptions& options) {
  return Batches(check_selecting(queries, keys, options).ranges).bytes();
}

void select(const Queries& queries, const Keys& keys, const Matrix& out,
            std::span<std::byte> workspace, const SelectOptions& options, const Context& context) {
  ScoreStep whole = check_selecting(queries, keys, options);
  const int rows = whole.ranges.rows();
  ops::check_typed({"out"}, out, DType::int32);
  ops::check_shape({"out"}, out, rows, out.cols);
  if (out.cols > kMostSelected) {
    ops::refuse({"k"}, "expected at most ", kMostSelected, ", got ", out.cols);
  }
  check_apart({"out"}, out, whole);
  const Batches batches(whole.ranges);
  ops::check_workspace(workspace, batches.bytes(), {{{"out"}, out}});
  check_apart({"workspace"}, ops::as_named(workspace.first(batches.bytes())).matrix, whole);
  const Target target = aim(whole, options, context);
  check_values(whole, context);
  if (is_empty(out)) return;

  whole.out = batches.merits_in(workspace);
  for (int first = 0, count = 0; first < rows; first += count) {
    count = std::min(batches.rows(), rows - first);
    ScoreStep scoring = whole.slice(first, count);
    const SelectStep selecting{whole.out, scoring.ranges, slice_rows(out, first, count), target};
    scoring.ranges.skipped = selecting.k();
    if (selecting.follows_scoring()) ops::run_step(scoring, target, context);
    ops::run_step(selecting, target, context);
  }
}

void store(const ConstMatrix& keys, const ConstMatrix& slots, const Cache& cache,
           const QuantizeOptions& options, const Context& context) {
  const StoreStep step = check_storing(keys, slots, cache, options);
  const Target target = ops::target_of(context);
  check_values(step, context);
  if (keys.rows > 0) ops::run_step(step, target, context);
}

void gather(const ConstCache& cache, const ConstMatrix& block_table, const ConstMatrix& offsets,
            const Matrix& codes, const Matrix& scales, const Context& context) {
  const GatherStep step = check_gathering(cache, block_table, offsets, codes, scales);
  const Target target = ops::target_of(context);
  check_values(step, context);
  if (codes.rows > 0) ops::run_step(step, target, context);
}

}  // namespace octavo::indexer

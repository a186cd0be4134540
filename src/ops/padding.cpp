#include "ops/padding.hpp"

#include "ops/groups.hpp"
#include "ops/host_indices.hpp"
#include "ops/steps.hpp"
#include "ops/target.hpp"

namespace octavo::ops {
namespace {

constexpr Name kLayout{"grouped_layout"};

void check_ids(const ConstMatrix& ids, std::int64_t experts) {
  for (int row = 0; row < ids.cols; ++row) {
    check_row_id(kLayout, load_index(ids, 0, row), experts, row);
  }
}

/// An expert with no rows may end where it starts, or where the one before it ends.
void check_ends(const PaddingStep& step) {
  for (int expert = 0; expert < step.layout.cols; ++expert) {
    const std::int64_t end = load_index(step.layout, 0, expert);
    if (expert > 0 && end == step.end_of(expert - 1)) continue;
    if (end < step.start_of(expert) || end > step.cleared.rows) {
      refuse(kLayout, "expected expert ", expert, " to end from row ", step.start_of(expert),
             " to ", step.cleared.rows, ", got ", end);
    }
  }
}

}  // namespace

void prepare_padding(PaddingStep step, std::int64_t experts, bool clears, const Context& context) {
  check_indices(kLayout, step.layout);
  check_floats({"d"}, step.cleared);
  check_writable({"d"}, step.cleared, {{kLayout, step.layout}});
  const Target target = target_of(context);
  PaddingStep on_host = step;
  if (HostIndices host(context); host.bring({&on_host.layout})) {
    if (step.alignment > 0) {
      check_ends(on_host);
    } else {
      check_ids(on_host.layout, experts);
    }
  }
  if (!clears || is_empty(step.cleared)) step.cleared = {};
  if (step.cleared.rows > 0 || step.spans.cols > 0) run_step(step, target, context);
}

}  // namespace octavo::ops

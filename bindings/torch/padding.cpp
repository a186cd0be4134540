// The operator behind `octavo.compat.deep_gemm`'s contiguous layouts.
#include "plan/padding.hpp"

#include <cstdint>

#include "ops/steps.hpp"
#include "ops/target.hpp"
#include "tensor.hpp"

namespace octavo::binding {
namespace {

/// With an `alignment`, the layout holds the experts' ends, and the result has a column for each.
Tensor prepare_op(const Tensor& layout, std::int64_t alignment, const Tensor& d, bool clears) {
  Call call({"d"}, d);
  check_axes({"d"}, d, 2, 2);
  check_axes({"grouped_layout"}, layout, 1, 1);
  if (alignment <= 0) check_sizes({"grouped_layout"}, layout, {d.size(0)});
  const ConstMatrix indices = call.indices({"grouped_layout"}, layout);
  ops::check_indices({"grouped_layout"}, indices);
  Tensor spans = call.empty({2, alignment > 0 ? indices.cols : 0}, ScalarType::Int);
  call.update({"d"}, d, d.sizes(), [&](const Matrix& out) {
    ops::check_floats({"d"}, out);
    ops::check_writable({"d"}, out, {{{"grouped_layout"}, indices}});
    const PaddingStep step{indices, clamp_index(alignment, kMaxExtent),
                           clears && !is_empty(out) ? out : Matrix{},
                           call.fresh_view(spans, DType::int32)};
    if (step.cleared.rows > 0 || step.spans.cols > 0) {
      ops::run_step(step, ops::target_of(call.context()), call.context());
    }
  });
  return spans;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("prepare_padding", TORCH_BOX(&prepare_op));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  library.def("prepare_padding(Tensor layout, int alignment, Tensor(a!) d, bool clears) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

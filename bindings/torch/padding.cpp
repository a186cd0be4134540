// The operator behind `octavo.compat.deep_gemm`'s contiguous layouts.
#include "ops/padding.hpp"

#include <cstdint>

#include "tensor.hpp"

namespace octavo::binding {
namespace {

/// With an `alignment`, the layout holds the experts' ends, and the result has a column for each.
Tensor prepare_op(const Tensor& layout, std::int64_t experts, std::int64_t alignment,
                  const Tensor& d, bool clears) {
  Call call({"d"}, d);
  check_axes({"d"}, d, 2, 2);
  check_sizes({"grouped_layout"}, layout, {alignment > 0 ? experts : d.size(0)});
  const ConstMatrix indices = call.indices({"grouped_layout"}, layout);
  Tensor spans = call.empty({2, alignment > 0 ? experts : 0}, ScalarType::Int);
  call.update({"d"}, d, d.sizes(), [&](const Matrix& out) {
    ops::prepare_padding(
        {indices, clamp_index(alignment, kMaxExtent), out, call.fresh_view(spans, DType::int32)},
        experts, clears, call.context());
  });
  return spans;
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("prepare_padding", TORCH_BOX(&prepare_op));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  library.def(
      "prepare_padding(Tensor layout, SymInt experts, int alignment, Tensor(a!) d, bool clears) -> "
      "Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

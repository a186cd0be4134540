// The operators `octavo::grouped_matmul` and `octavo::moe`.
#include "octavo/grouped.hpp"

#include <cstdint>
#include <optional>
#include <string>

#include "octavo/moe.hpp"
#include "tensor.hpp"

namespace octavo::binding {
namespace {

using std::int64_t;
using OptionalTensor = std::optional<Tensor>;

/// Python has seen to it that the tensors given describe exactly one layout.
Groups groups_of(Call& call, const Tensor& a, const Experts& b, const OptionalTensor& counts,
                 const OptionalTensor& starts, const OptionalTensor& offsets,
                 const OptionalTensor& row_ids) {
  const auto view = [&](const Name& name, const OptionalTensor& tensor) -> ConstMatrix {
    if (!tensor) ops::refuse(name, "expected a tensor, got None");
    check_axes(name, *tensor, 1, 1);
    return call.indices(name, *tensor);
  };
  if (counts && !starts) {
    if (a.dim() != 3 || a.size(0) != b.count) {
      ops::refuse({"a"}, "expected shape [", b.count, ", capacity, K] with counts alone, got ",
                  to_text(a.sizes()), "; for ragged rows give starts too, or offsets");
    }
    return Groups::masked(view({"counts"}, counts));
  }
  check_axes({"a"}, a, 2, 2);
  if (offsets) return Groups::offsets(view({"offsets"}, offsets));
  if (row_ids) return Groups::row_ids(view({"row_ids"}, row_ids));
  return Groups::ragged(view({"starts"}, starts), view({"counts"}, counts));
}

struct Product {
  Call& call;
  ConstQuantized a;
  Experts b;
  Groups groups;
  GroupedOptions options;
  Shape shape;

  void operator()(const Matrix& out) const {
    const auto workspace =
        call.workspace(grouped_matmul_workspace_bytes(a, b, options, call.context()));
    grouped_matmul(a, b, groups, out, workspace, options, call.context());
  }
};

Tensor return_product(const Product& product, std::optional<ScalarType> type) {
  return product.call.fill_new(product.shape, type.value_or(ScalarType::BFloat16), product);
}

void fill_product(const Product& product, const Tensor& out) {
  product.call.update({"out"}, out, product.shape, product);
}

std::string explain_product(const Product& product, std::optional<ScalarType> type) {
  std::string text;
  product.call.fill_new(product.shape, type.value_or(ScalarType::BFloat16), [&](const Matrix& out) {
    text = explain_grouped_matmul(product.a, product.b, product.groups, out, product.options,
                                  product.call.context());
  });
  return text;
}

/// Reads a grouped matmul's arguments, then leaves the rest to `kFinish`.
template <auto kFinish, class Result>
auto grouped_op(const Tensor& a, const Tensor& a_scales, int64_t a_block_rows, int64_t a_block_cols,
                const Tensor& b, const Tensor& b_scales, int64_t b_block_rows, int64_t b_block_cols,
                const Result& result, const OptionalTensor& counts, const OptionalTensor& starts,
                const OptionalTensor& offsets, const OptionalTensor& row_ids, bool batch_invariant,
                int64_t max_sms) {
  Call call({"a", "codes"}, a);
  ConstQuantized activations = call.quantized("a", a, a_scales, {a_block_rows, a_block_cols});
  const Experts experts = call.experts("b", b, b_scales, {b_block_rows, b_block_cols});
  const Groups groups = groups_of(call, a, experts, counts, starts, offsets, row_ids);
  if (batch_invariant) activations.codes = call.on_fast_path({"a", "codes"}, a, activations.codes);
  return kFinish(Product{call,
                         activations,
                         experts,
                         groups,
                         {batch_invariant, narrowed(max_sms)},
                         with_last_axis(a.sizes(), b.size(1))},
                 result);
}

Tensor moe_op(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& gate_up,
              const Tensor& gate_up_scales, int64_t gate_up_rows, int64_t gate_up_cols,
              const Tensor& down, const Tensor& down_scales, int64_t down_rows, int64_t down_cols,
              std::optional<double> limit, int64_t first_expert, bool batch_invariant,
              int64_t max_sms) {
  Call call({"x"}, x);
  const ConstMatrix tokens = call.floats({"x"}, x);
  const Routing routing{call.indices({"expert_ids"}, ids),
                        call.floats({"expert_weights"}, weights)};
  check_sizes({"expert_ids"}, ids, with_last_axis(x.sizes(), routing.ids.cols));
  check_sizes({"expert_weights"}, weights, ids.sizes());
  const Experts first =
      call.experts("gate_up", gate_up, gate_up_scales, {gate_up_rows, gate_up_cols});
  const Experts second = call.experts("down", down, down_scales, {down_rows, down_cols});
  const MoeOptions options{limit, first_expert, {batch_invariant, narrowed(max_sms)}};
  const auto workspace =
      call.workspace(moe_workspace_bytes(tokens, routing, first, second, options, call.context()));
  return call.fill_new(x.sizes(), x.scalar_type(), [&](const Matrix& out) {
    moe(tokens, routing, first, second, out, workspace, options, call.context());
  });
}

void implement(torch::stable::detail::StableLibrary& library) {
  using OutDtype = std::optional<ScalarType>;
  library.impl("grouped_matmul", TORCH_BOX(&(grouped_op<return_product, OutDtype>)));
  library.impl("grouped_matmul_out", TORCH_BOX(&(grouped_op<fill_product, Tensor>)));
  library.impl("explain_grouped_matmul", TORCH_BOX(&(grouped_op<explain_product, OutDtype>)));
  library.impl("moe", TORCH_BOX(&moe_op));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  const std::string operands = std::string("(") + quantized_schema("a") + quantized_schema("b");
  const std::string options = "bool batch_invariant=False, int max_sms=0)";
  const std::string rest =
      "Tensor? counts, Tensor? starts, Tensor? offsets, Tensor? row_ids, " + options;
  const std::string returning = operands + "ScalarType? out_dtype, " + rest;
  library.def(("grouped_matmul" + returning + " -> Tensor").c_str());
  library.def(("grouped_matmul_out" + operands + "Tensor(a!) out, " + rest + " -> ()").c_str());
  library.def(("explain_grouped_matmul" + returning + " -> str").c_str());
  library.def(("moe(Tensor x, Tensor expert_ids, Tensor expert_weights, " +
               quantized_schema("gate_up") + quantized_schema("down") +
               "float? limit=None, int first_expert=0, " + options + " -> Tensor")
                  .c_str());
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

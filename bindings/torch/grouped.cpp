// The operator `octavo::grouped_matmul`, and its variants.
#include "octavo/grouped.hpp"

#include <cstdint>
#include <optional>
#include <string>

#include "weight.hpp"

namespace octavo::binding {
namespace {

using std::int64_t;
using OutDtype = std::optional<ScalarType>;

/// Python has seen to it that the tensors given describe exactly one layout.
Groups groups_of(Call& call, const Tensor& a, int64_t experts, const OptionalTensor& counts,
                 const OptionalTensor& starts, const OptionalTensor& offsets,
                 const OptionalTensor& row_ids) {
  const auto view = [&](const Name& name, const OptionalTensor& tensor) -> ConstMatrix {
    if (!tensor) ops::refuse(name, "expected a tensor, got None");
    check_axes(name, *tensor, 1, 1);
    return call.indices(name, *tensor);
  };
  if (counts && !starts) {
    if (a.dim() != 3 || a.size(0) != experts) {
      ops::refuse({"a"}, "expected shape [", experts, ", capacity, K] with counts alone, got ",
                  to_text(a.sizes()), "; for ragged rows give starts too, or offsets");
    }
    return Groups::masked(view({"counts"}, counts));
  }
  check_axes({"a"}, a, 2, 2);
  if (offsets) return Groups::offsets(view({"offsets"}, offsets));
  if (row_ids) return Groups::row_ids(view({"row_ids"}, row_ids));
  return Groups::ragged(view({"starts"}, starts), view({"counts"}, counts));
}

/// All of a grouped matmul's arguments but `a`, which may or may not be quantised.
struct Product {
  Call& call;
  Weight b;
  Groups groups;
  GroupedOptions options;
  Shape shape;
  ScalarType usual_type;

  auto computing(const auto& a) const {
    return [&](const Matrix& out) {
      const auto workspace =
          call.workspace(grouped_matmul_workspace_bytes(a, b, options, call.context()));
      grouped_matmul(a, b, groups, out, workspace, options, call.context());
    };
  }
};

/// The ways to finish an operator. `result` is the tensor to fill, or the type of a new one.
struct Run {
  static Tensor finish(const auto& a, const Product& product, OutDtype result) {
    return product.call.fill_new(product.shape, result.value_or(product.usual_type),
                                 product.computing(a));
  }

  static void finish(const auto& a, const Product& product, const Tensor& result) {
    product.call.update({"out"}, result, product.shape, product.computing(a));
  }
};

struct Explain {
  static std::string finish(const auto& a, const Product& product, OutDtype result) {
    std::string text;
    product.call.fill_new(product.shape, result.value_or(product.usual_type),
                          [&](const Matrix& out) {
                            text = explain_grouped_matmul(a, product.b, product.groups, out,
                                                          product.options, product.call.context());
                          });
    return text;
  }
};

/// Without scales, `a` holds unquantised values.
template <class Finisher, class Result>
auto grouped_op(const Tensor& a, const OptionalTensor& a_scales, const OptionalTensor& a_sums,
                int64_t a_block_rows, int64_t a_block_cols, const Tensor& codes,
                const Tensor& scales, const OptionalTensor& group_scales,
                const OptionalTensor& zeros, int64_t format, int64_t rows, int64_t cols,
                int64_t block_rows, int64_t block_cols, const Result& result,
                const OptionalTensor& counts, const OptionalTensor& starts,
                const OptionalTensor& offsets, const OptionalTensor& row_ids, bool batch_invariant,
                int64_t max_sms) {
  const Name name{"a", a_scales ? "codes" : ""};
  Call call(name, a);
  GroupedOptions options{batch_invariant, narrowed(max_sms)};
  const auto finish = [&](const auto& inputs) {
    const Weight b = WeightArguments{codes,  scales, group_scales, zeros,
                                     format, rows,   cols,         {block_rows, block_cols}}
                         .stack(call, "b");
    const Product product{
        .call = call,
        .b = b,
        .groups = groups_of(call, a, b.parts().experts, counts, starts, offsets, row_ids),
        .options = options,
        .shape = with_last_axis(a.sizes(), b.parts().rows),
        .usual_type = a_scales ? ScalarType::BFloat16 : a.scalar_type()};
    return Finisher::finish(inputs, product, result);
  };
  if (a_scales && a.scalar_type() == ScalarType::Char) {
    return finish(call.int8_rows("a", a, *a_scales, a_sums));
  }
  const Block block{a_block_rows, a_block_cols};
  ConstQuantized inputs;
  if (!a_scales) {
    inputs.codes = call.checked_floats(name, a);
  } else if (a.dim() == 3) {  // Masked rows, whose scales need not merge into one matrix.
    const Experts shares = call.experts("a", a, *a_scales, block);
    inputs = {call.view(name, a, DType::fp8), shares.first.scales, block};
    inputs.scales.rows *= shares.count;
    options.scale_stride = shares.scale_stride;
  } else {
    inputs = call.quantized("a", a, *a_scales, block);
  }
  if (batch_invariant) inputs.codes = call.on_fast_path(name, a, inputs.codes);
  return a_scales ? finish(inputs) : finish(inputs.codes);
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("grouped_matmul", TORCH_BOX(&(grouped_op<Run, OutDtype>)));
  library.impl("grouped_matmul_out", TORCH_BOX(&(grouped_op<Run, Tensor>)));
  library.impl("explain_grouped_matmul", TORCH_BOX(&(grouped_op<Explain, OutDtype>)));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  const std::string operands =
      "(Tensor a, Tensor? a_scales, Tensor? a_sums, SymInt a_block_rows, SymInt a_block_cols, " +
      WeightArguments::schema("b");
  const std::string rest =
      "Tensor? counts, Tensor? starts, Tensor? offsets, Tensor? row_ids, "
      "bool batch_invariant=False, int max_sms=0)";
  const std::string returning = operands + "ScalarType? out_dtype, " + rest;
  library.def(("grouped_matmul" + returning + " -> Tensor").c_str());
  library.def(("grouped_matmul_out" + operands + "Tensor(a!) out, " + rest + " -> ()").c_str());
  library.def(("explain_grouped_matmul" + returning + " -> str").c_str());
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

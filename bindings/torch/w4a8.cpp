// The W4A8 forms of the dense operators.
#include <cstdint>
#include <optional>

#include "layer.hpp"

namespace octavo::binding {
namespace {

using std::int64_t;
using OptionalTensor = std::optional<Tensor>;

Int4Weight weight_of(Call& call, std::string_view name, const Tensor& packed, const Tensor& scales,
                     const OptionalTensor& group_scales, const Tensor& zeros, int64_t rows,
                     int64_t cols) {
  const auto for_each_channel = [&](std::string_view member, const Tensor& tensor) {
    check_sizes({name, member}, tensor, {packed.size(0)});
    return call.floats({name, member}, tensor);
  };
  Int4Weight weight{.packed = call.dense_int8({name, "packed"}, packed),
                    .scales = for_each_channel("scales", scales),
                    .rows = rows,
                    .cols = cols};
  if (group_scales) {
    weight.group_scales = call.dense_int8({name, "group_scales"}, *group_scales);
    weight.group_zeros = call.dense_int8({name, "group_zeros"}, zeros);
  } else {
    weight.zeros = for_each_channel("zeros", zeros);
  }
  return weight;
}

template <class Finisher, class Result, class... Rest>
auto matmul_op(const Tensor& a, const Tensor& a_scales, const OptionalTensor& a_sums,
               const Tensor& packed, const Tensor& scales, const OptionalTensor& group_scales,
               const Tensor& zeros, int64_t rows, int64_t cols, const Result& result,
               const OptionalTensor& bias, bool batch_invariant, int64_t max_sms,
               bool constant_weights, Rest... rest) {
  Call call({"a", "codes"}, a);
  const ConstMatrix codes = call.int8({"a", "codes"}, a);
  ConstInt8Rows activations{codes, call.column({"a", "scales"}, a_scales, a.sizes())};
  if (a_sums) activations.sums = call.column({"a", "sums"}, *a_sums, a.sizes());
  const Int4Weight weight = weight_of(call, "b", packed, scales, group_scales, zeros, rows, cols);
  return Finisher::finish(
      Layer(call, a, weight, rows, bias, batch_invariant, max_sms, constant_weights), activations,
      result, rest...);
}

template <class Result>
auto linear_op(const Tensor& x, const Tensor& packed, const Tensor& scales,
               const OptionalTensor& group_scales, const Tensor& zeros, int64_t rows, int64_t cols,
               const Result& result, const OptionalTensor& bias, bool batch_invariant,
               int64_t max_sms) {
  Call call({"x"}, x);
  const ConstMatrix activations = call.floats({"x"}, x);
  const Int4Weight weight =
      weight_of(call, "weight", packed, scales, group_scales, zeros, rows, cols);
  return Layer(call, x, weight, rows, bias, batch_invariant, max_sms)
      .apply(activations, x.scalar_type(), result);
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("w4a8_matmul", TORCH_BOX(&(matmul_op<Multiply, OutDtype>)));
  library.impl("w4a8_matmul_out", TORCH_BOX(&(matmul_op<Multiply, Tensor>)));
  library.impl("w4a8_list_plans", TORCH_BOX(&(matmul_op<ListPlans, OutDtype>)));
  library.impl("w4a8_run_plan", TORCH_BOX(&(matmul_op<RunPlan, Tensor, int64_t>)));
  library.impl("w4a8_linear", TORCH_BOX(&linear_op<OutDtype>));
  library.impl("w4a8_linear_out", TORCH_BOX(&linear_op<Tensor>));
}

}  // namespace

// `zeros` are the groups' if there are group scales, and otherwise the channels'.
STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  define_layer(library, "w4a8_", "Tensor a, Tensor a_scales, Tensor? a_sums, ",
               "Tensor packed, Tensor scales, Tensor? group_scales, Tensor zeros, SymInt rows, "
               "SymInt cols, ");
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

// The indexer's operators. Python makes the tensors that they fill.
#include "octavo/indexer.hpp"

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "numeric/view.hpp"
#include "plan/indexer/keys.hpp"
#include "tensor.hpp"

namespace octavo::binding {
namespace {

using indexer::kCodeAlignment;

/// A copy would not do, for an output or for a cache of many gigabytes.
Matrix in_place(const Call& call, const Name& name, const Tensor& tensor, DType dtype) {
  check_axes(name, tensor, 2, 2);
  const std::optional<Matrix> view = call.try_view(name, tensor, dtype);
  if (!view) ops::refuse(name, "expected an address aligned for ", name_of(dtype));
  return *view;
}

ConstMatrix codes_of(Call& call, const Name& name, const Tensor& codes) {
  check_type(name, codes, ScalarType::Float8_e4m3fn, "float8_e4m3fn");
  const Matrix view = call.view(name, codes, DType::fp8);
  const bool is_readable = has_aligned_rows(view, kCodeAlignment) && view.row_stride >= view.cols;
  return is_readable ? view : call.dense(codes, view);
}

ConstMatrix list_of(Call& call, const Name& name, const Tensor& indices) {
  check_axes(name, indices, 1, 1);
  return call.indices(name, indices);
}

ConstMatrix table_of(Call& call, const Tensor& block_table) {
  check_axes({"block_table"}, block_table, 2, 2);
  return call.indices({"block_table"}, block_table);
}

/// Its shape gives only a page's size: `[pages, keys, width + 4]`, perhaps with one head.
indexer::Cache cache_of(const Call& call, const Tensor& cache) {
  call.check_device({"cache"}, cache);
  check_axes({"cache"}, cache, 1);
  check_type({"cache"}, cache, ScalarType::Byte, "uint8");
  const Sizes sizes = cache.sizes();
  if (sizes.size() != 3 && (sizes.size() != 4 || sizes[2] != 1)) {
    ops::refuse({"cache"}, "expected shape [pages, keys, 1, width + 4], got ", to_text(sizes));
  }
  if (cache.numel() > 0 &&
      (cache.strides().back() != 1 || (sizes[1] > 1 && cache.stride(1) != sizes.back()))) {
    ops::refuse({"cache"}, "expected contiguous pages, got strides ", to_text(cache.strides()));
  }
  return {cache.data_ptr(), sizes[0], sizes[1], sizes.back() - 4, cache.stride(0)};
}

indexer::RaggedKeys ragged_keys(Call& call, const Tensor& codes, const Tensor& scales,
                                const Tensor& starts, const Tensor& ends) {
  check_axes({"keys", "codes"}, codes, 2, 2);
  check_type({"keys", "scales"}, scales, ScalarType::Float, "fp32");
  const ConstMatrix view = call.column({"keys", "scales"}, scales, codes.sizes());
  // Otherwise their layout would choose the kernel, and with it a score's last bits.
  const bool is_readable =
      view.row_stride == 1 && reinterpret_cast<std::uintptr_t>(view.data) % kCodeAlignment == 0;
  return {codes_of(call, {"keys", "codes"}, codes),
          is_readable ? view : transposed(call.dense(scales, transposed(view))),
          list_of(call, {"starts"}, starts), list_of(call, {"ends"}, ends)};
}

indexer::PagedKeys paged_keys(Call& call, const Tensor& cache, const Tensor& lengths,
                              const Tensor& block_table) {
  check_axes({"lengths"}, lengths, 1, 2);
  const ConstMatrix view = call.indices({"lengths"}, lengths);
  return {cache_of(call, cache), lengths.dim() == 1 ? transposed(view) : view,
          table_of(call, block_table)};
}

/// `keys` is a cache, and `first` a block table, unless there are `scales`.
std::pair<indexer::Queries, indexer::Keys> operands_of(Call& call, const Tensor& q,
                                                       const Tensor& weights, const Tensor& keys,
                                                       const OptionalTensor& scales,
                                                       const Tensor& first, const Tensor& ends) {
  check_axes({"q"}, q, scales ? 3 : 4, scales ? 3 : 4);
  const std::int64_t heads = q.sizes().end()[-2];
  check_sizes({"weights"}, weights, {scales ? q.size(0) : q.size(0) * q.size(1), heads});
  const indexer::Queries queries{codes_of(call, {"q"}, q), call.floats({"weights"}, weights)};
  if (scales) return {queries, ragged_keys(call, keys, *scales, first, ends)};
  const indexer::PagedKeys paged = paged_keys(call, keys, ends, first);
  check_sizes({"block_table"}, first, {q.size(0), first.size(1)});
  return {queries, paged};
}

void score_op(const Tensor& q, const Tensor& weights, const Tensor& keys,
              const OptionalTensor& scales, const Tensor& first, const Tensor& ends,
              const Tensor& out, bool by_key, bool batch_invariant, std::int64_t max_sms) {
  Call call({"q"}, q);
  const auto [queries, scored] = operands_of(call, q, weights, keys, scales, first, ends);
  indexer::score(queries, scored,
                 in_place(call, {"out"}, out, float_dtype_of({"out"}, out.scalar_type())),
                 {by_key, narrowed(max_sms), batch_invariant}, call.context());
}

void select_op(const Tensor& q, const Tensor& weights, const Tensor& keys,
               const OptionalTensor& scales, const Tensor& first, const Tensor& ends,
               const Tensor& out, std::optional<std::int64_t> max_length, bool batch_invariant,
               std::int64_t max_sms) {
  Call call({"q"}, q);
  const auto [queries, scored] = operands_of(call, q, weights, keys, scales, first, ends);
  check_type({"out"}, out, ScalarType::Int, "int32");
  const Matrix view = in_place(call, {"out"}, out, DType::int32);
  const indexer::SelectOptions options{max_length, narrowed(max_sms), batch_invariant};
  indexer::select(queries, scored, view,
                  call.workspace(indexer::select_workspace_bytes(queries, scored, options)),
                  options, call.context());
}

void store_op(const Tensor& keys, const Tensor& slots, const Tensor& cache, bool power_of_two) {
  Call call({"keys"}, keys);
  check_axes({"keys"}, keys, 2, 2);
  indexer::store(call.floats({"keys"}, keys), list_of(call, {"slots"}, slots),
                 cache_of(call, cache), {power_of_two ? ScaleFormat::ue8m0 : ScaleFormat::fp32},
                 call.context());
}

void gather_op(const Tensor& cache, const Tensor& block_table, const Tensor& offsets,
               const Tensor& codes, const Tensor& scales) {
  Call call({"cache"}, cache);
  check_type({"out", "codes"}, codes, ScalarType::Float8_e4m3fn, "float8_e4m3fn");
  check_type({"out", "scales"}, scales, ScalarType::Float, "fp32");
  indexer::gather(cache_of(call, cache), table_of(call, block_table),
                  list_of(call, {"offsets"}, offsets),
                  in_place(call, {"out", "codes"}, codes, DType::fp8),
                  in_place(call, {"out", "scales"}, scales, DType::fp32), call.context());
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("indexer_score", TORCH_BOX(&score_op));
  library.impl("indexer_select", TORCH_BOX(&select_op));
  library.impl("indexer_store", TORCH_BOX(&store_op));
  library.impl("indexer_gather", TORCH_BOX(&gather_op));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  const auto define = [&](const std::string& name, const char* option) {
    library.def((name +
                 "(Tensor q, Tensor weights, Tensor keys, Tensor? scales, Tensor first, "
                 "Tensor ends, Tensor(a!) out, " +
                 option + ", bool batch_invariant, int max_sms) -> ()")
                    .c_str());
  };
  define("indexer_score", "bool by_key");
  define("indexer_select", "SymInt? max_length");
  library.def("indexer_store(Tensor keys, Tensor slots, Tensor(a!) cache, bool ue8m0) -> ()");
  library.def(
      "indexer_gather(Tensor cache, Tensor block_table, Tensor offsets, Tensor(a!) codes, "
      "Tensor(b!) scales) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

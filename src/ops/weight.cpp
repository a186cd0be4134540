#include "ops/weight.hpp"

#include <algorithm>

#include "numeric/int8.hpp"
#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "ops/four_bit.hpp"
#include "plan/groups.hpp"

namespace octavo {

Weight Weight::fp8(const ConstQuantized& weight) { return ops::in_rows(Format::fp8, weight); }

Weight Weight::int8(const ConstQuantized& weight) { return ops::in_rows(Format::int8, weight); }

Weight Weight::qserve(const Int4Weight& weight) {
  return Weight({{weight.packed, transposed(weight.scales), {1, kMaxExtent}},
                 Format::qserve,
                 weight.rows,
                 weight.cols,
                 transposed(weight.zeros),
                 weight.group_scales,
                 weight.group_zeros});
}

Weight Weight::stacked(std::int64_t count, std::int64_t code_stride,
                       std::int64_t scale_stride) const {
  Weight result = *this;
  result.parts_.is_stack = true;
  result.parts_.experts = count;
  result.parts_.code_stride = code_stride;
  result.parts_.scale_stride = scale_stride;
  return result;
}

namespace ops {
namespace {

constexpr int kPackCols = 128;  // Packed weights are padded to this, and their groups are as wide.
constexpr int kPackAlignment = 16;

void check_bytes(const Name& name, const ConstMatrix& matrix, std::int64_t rows,
                 std::int64_t cols) {
  check_typed(name, matrix, DType::int8);
  check_shape(name, matrix, rows, cols);
  if (!is_empty(matrix) && !has_aligned_rows(matrix, kPackAlignment)) {
    refuse(name, "expected contiguous rows that start on multiples of ", kPackAlignment,
           " bytes, got strides [", matrix.row_stride, ", ", matrix.col_stride, "] from ",
           matrix.data);
  }
}

/// The caller gave these as a row.
void check_each_channel(const Name& name, const ConstMatrix& column, std::int64_t channels) {
  check_floats(name, transposed(column));
  check_shape(name, transposed(column), 1, channels);
}

Weights check_packs(std::string_view name, Weights weights) {
  const format::Description& description = format::description_of(weights.format);
  if (weights.rows < 0 || weights.rows > kMaxExtent || weights.cols < 0 ||
      weights.cols > int8::kMaxCols) {
    refuse({name},
           "expected N under 2^31 and K under 131072, beyond which int32 could overflow, got [",
           weights.rows, ", ", weights.cols, "]");
  }
  const std::int64_t n = round_up(weights.rows, description.pack_rows);
  const std::int64_t groups = ceil_div(weights.cols, kPackCols);
  const std::int64_t row_bytes = groups * kPackCols * description.code_bits / 8;
  check_bytes({name, "packed"}, weights.codes, n, row_bytes);
  if (!is_empty(weights.codes) && weights.codes.row_stride != row_bytes) {
    refuse({name, "packed"}, "expected a row stride of ", row_bytes, ", got ",
           weights.codes.row_stride);
  }
  if (weights.code_stride % kPackAlignment != 0) {
    refuse({name, "packed"}, "expected experts that start on multiples of ", kPackAlignment,
           " bytes, got a stride of ", weights.code_stride);
  }
  check_each_channel({name, "scales"}, weights.scales, n);
  if (is_given(weights.zeros)) {
    if (is_given(weights.group_scales) || is_given(weights.group_zeros)) {
      refuse({name, "zeros"}, "expected none beside the groups' scales and zeros, got both");
    }
    check_each_channel({name, "zeros"}, weights.zeros, n);
  } else if (!is_empty(weights.codes)) {
    check_bytes({name, "group_scales"}, weights.group_scales, groups, n);
    check_bytes({name, "group_zeros"}, weights.group_zeros, groups, n);
  }
  weights.block.cols = std::max<std::int64_t>(weights.cols, 1);
  return weights;
}

Weights check_rows(std::string_view name, Weights weights) {
  const DType stored = format::description_of(weights.format).stored;
  weights.block = check_quantized(name, weights, stored).block;
  weights.codes = with_plausible_stride(weights.codes);
  return weights;
}

Weights check_first(std::string_view name, const Weights& weights) {
  const format::Description& description = format::description_of(weights.format);
  if (description.has_records) return check_records(name, weights);
  return description.is_packed() ? check_packs(name, weights) : check_rows(name, weights);
}

}  // namespace

ConstMatrix with_plausible_stride(ConstMatrix codes) {
  if (codes.rows == 1) codes.row_stride = std::max(codes.row_stride, codes.cols);
  return codes;
}

Weight in_rows(Format format, const ConstQuantized& weight) {
  return Weight({weight, format, weight.codes.rows, weight.codes.cols});
}

Weight weight_of(const Experts& experts) {
  return Weight::fp8(experts.first)
      .stacked(experts.count, experts.code_stride, experts.scale_stride);
}

Weights check_matrix(std::string_view name, const Weight& weight) {
  const Weights& weights = weight.parts();
  if (weights.is_stack) refuse({name}, "expected one matrix, got a stack of ", weights.experts);
  return check_first(name, weights);
}

Weights check_stack(std::string_view name, const Weight& weight) {
  Weights weights = weight.parts();
  if (!weights.is_stack) refuse({name}, "expected a stack of experts, got one matrix");
  if (weights.experts < 0 || weights.experts > plan::kMaxExperts) {
    refuse({name}, "expected at most ", plan::kMaxExperts, " experts, got ", weights.experts);
  }
  if (weights.experts == 0) {  // There is a shape to check, but no data, and none will be read.
    alignas(16) static constexpr float kStandIn = 0;
    weights.codes.data = weights.scales.data = &kStandIn;
    for (ConstMatrix* each : {&weights.zeros, &weights.group_scales, &weights.group_zeros}) {
      if (!is_empty(*each)) each->data = &kStandIn;
    }
  }
  return check_first(name, weights);
}

void check_depth(std::string_view name, const Weights& weights, std::int64_t k) {
  if (weights.cols != k) {
    refuse({name}, "expected shape [N, ", k, "] to match the activations, got [", weights.rows,
           ", ", weights.cols, "]");
  }
}

void check_apart(const NamedMatrix& written, std::string_view name, const Weights& weights) {
  const auto whole = [&](const ConstMatrix& first, std::int64_t stride) {
    return weights.is_stack ? span_of(first, weights.experts, stride) : first;
  };
  const auto following = [&](const ConstMatrix& first) {
    return whole(first, first.rows * first.row_stride);
  };
  const bool is_packed = format::description_of(weights.format).is_packed();
  check_writable(
      written.name, written.matrix,
      {{{name, is_packed ? "packed" : "codes"}, whole(weights.codes, weights.code_stride)},
       {{name, "scales"}, whole(weights.scales, weights.scale_stride)},
       {{name, "group_scales"}, following(weights.group_scales)},
       {{name, "group_zeros"}, following(weights.group_zeros)},
       {{name, "zeros"}, whole(weights.zeros, weights.scale_stride)}});
}

}  // namespace ops
}  // namespace octavo

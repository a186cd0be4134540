#include "weight.hpp"

#include <array>

#include "format/table.hpp"
#include "four_bit.hpp"
#include "ops/weight.hpp"

namespace octavo::binding {
namespace {

const format::Description& description_at(std::string_view name, std::int64_t format) {
  const std::int64_t index = format & kFormatIndexMask;
  if (index >= std::ssize(format::kDescriptions)) {
    ops::refuse({name, "format"}, "expected one of ", format::kCount, " formats, got index ",
                index);
  }
  return format::kDescriptions.at(index);
}

/// With 3 axes it is a stack, whose tensors all have a first axis for the experts.
Weight packed_weight(Call& call, std::string_view name, const WeightArguments& given,
                     std::int64_t axes) {
  const bool is_stack = axes == 3;
  const auto bytes = [&](std::string_view member, const Tensor& tensor) {
    check_axes({name, member}, tensor, axes, axes);
    if (is_stack) {
      check_sizes({name, member}, tensor, {given.codes.size(0), tensor.size(1), tensor.size(2)});
    }
    ConstMatrix first = call.dense(tensor, call.int8({name, member}, tensor));
    first.rows = tensor.size(axes - 2);
    return first;
  };
  const auto for_each_channel = [&](std::string_view member, const Tensor& tensor) {
    check_sizes({name, member}, tensor, given.codes.sizes().slice(0, axes - 1));
    const Matrix view = call.floats({name, member}, tensor);
    ConstMatrix first = is_stack ? call.dense(tensor, view) : view;
    first.rows = 1;
    return first;
  };
  if (!given.zeros) ops::refuse({name, "zeros"}, "expected a tensor, got None");
  Int4Weight first{.packed = bytes("packed", given.codes),
                   .scales = for_each_channel("scales", given.scales),
                   .rows = given.rows,
                   .cols = given.cols};
  if (given.group_scales) {
    first.group_scales = bytes("group_scales", *given.group_scales);
    first.group_zeros = bytes("group_zeros", *given.zeros);
  } else {
    first.zeros = for_each_channel("zeros", *given.zeros);
  }
  const Weight weight = Weight::qserve(first);
  if (!is_stack) return weight;
  return weight.stacked(given.codes.size(0), first.packed.rows * first.packed.cols,
                        first.packed.rows);
}

/// The codes are records, and the scales are the channels'.
void check_repacked(std::string_view name, const WeightArguments& given, std::int64_t axes) {
  check_axes({name}, given.codes, axes, axes);
  Shape channels = with_last_axis(given.codes.sizes(), 1);
  channels.end()[-2] = given.rows;
  check_sizes({name, "channel_scales"}, given.scales, channels);
  const ScalarType records = given.codes.scalar_type();
  const ScalarType scales = given.scales.scalar_type();
  if (records != ScalarType::Char || scales != ScalarType::Float) {
    ops::refuse({name}, "expected int8 records and fp32 scales, got ", toString(records), " and ",
                toString(scales));
  }
}

Weight repacked_matrix(Call& call, std::string_view name, const WeightArguments& given) {
  check_repacked(name, given, 2);
  return Weight::four_bit(four_bit_format_of(name, given.format, given.block.cols), given.cols,
                          {call.view({name}, given.codes, DType::int8),
                           call.view({name, "channel_scales"}, given.scales, DType::fp32)});
}

Weight repacked_stack(Call& call, std::string_view name, const WeightArguments& given) {
  check_repacked(name, given, 3);
  const auto [records, record_stride] = call.stack({name}, given.codes, DType::int8);
  const auto [scales, scale_stride] =
      call.stack({name, "channel_scales"}, given.scales, DType::fp32);
  return Weight::four_bit(four_bit_format_of(name, given.format, given.block.cols), given.cols,
                          {records, scales})
      .stacked(given.codes.size(0), record_stride, scale_stride);
}

}  // namespace

std::string WeightArguments::schema(const std::string& name) {
  constexpr std::array<std::array<const char*, 2>, 9> kArguments = {{{"Tensor", ""},
                                                                     {"Tensor", "_scales"},
                                                                     {"Tensor?", "_group_scales"},
                                                                     {"Tensor?", "_zeros"},
                                                                     {"int", "_format"},
                                                                     {"SymInt", "_rows"},
                                                                     {"SymInt", "_cols"},
                                                                     {"SymInt", "_block_rows"},
                                                                     {"SymInt", "_block_cols"}}};
  std::string text;
  for (const auto& [type, suffix] : kArguments) {
    text.append(type).append(" ").append(name).append(suffix).append(", ");
  }
  return text;
}

Weight WeightArguments::matrix(Call& call, std::string_view name) const {
  const format::Description& description = description_at(name, format);
  if (description.has_records) return repacked_matrix(call, name, *this);
  if (description.is_packed()) return packed_weight(call, name, *this, 2);
  const ConstQuantized matrix = call.quantized(name, codes, scales, block, description.stored);
  check_axes({name}, codes, 2, 2);
  return ops::in_rows(static_cast<Format>(format), matrix);
}

Weight WeightArguments::stack(Call& call, std::string_view name) const {
  const format::Description& description = description_at(name, format);
  if (description.has_records) return repacked_stack(call, name, *this);
  if (description.is_packed()) return packed_weight(call, name, *this, 3);
  const Experts experts = call.experts(name, codes, scales, block, description.stored);
  return ops::in_rows(static_cast<Format>(format), experts.first)
      .stacked(experts.count, experts.code_stride, experts.scale_stride);
}

}  // namespace octavo::binding

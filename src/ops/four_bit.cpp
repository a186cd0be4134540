#include "ops/four_bit.hpp"

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/backend.hpp"
#include "cpu/threads.hpp"
#include "cuda/backend.hpp"
#include "format/repack.hpp"
#include "ops/target.hpp"
#include "ops/validate.hpp"
#include "ops/weight.hpp"

namespace octavo {
namespace ops {
namespace {

constexpr int kLeastGroup = 16;

void check_format(const FourBitFormat& format, std::int64_t cols) {
  if (size_of(format.scale_type) == 1 && format.scale_type != DType::int8) {
    const bool is_mx = format.scale_type == DType::e8m0;
    const auto fixed = is_mx ? FourBitFormat::mxfp4() : FourBitFormat::nvfp4();
    const char* name = is_mx ? "MXFP4" : "NVFP4";
    if (format.group_size != fixed.group_size) {
      refuse({"group_size"}, "expected ", fixed.group_size, " for ", name, ", got ",
             format.group_size);
    }
    if (format.has_zeros) refuse({"zeros"}, "expected none for ", name, ", got some");
    return;
  }
  check_floats({"scales"}, {nullptr, format.scale_type});
  if (format.group_size < 1 || (format.group_size < cols && format.group_size % kLeastGroup != 0)) {
    refuse({"group_size"}, "expected a multiple of ", kLeastGroup, " or all of K, got ",
           format.group_size);
  }
}

void check_like(const Name& name, const ConstMatrix& matrix, const ConstMatrix& wanted) {
  check_typed(name, matrix, wanted.dtype);
  check_shape(name, matrix, wanted.rows, wanted.cols);
}

void check_optional(const Name& name, const ConstMatrix& matrix, bool is_wanted,
                    const ConstMatrix& wanted) {
  if (is_wanted) {
    check_like(name, matrix, wanted);
  } else if (is_given(matrix)) {
    refuse(name, "expected none in this format, got a matrix");
  }
}

void check_stored(const ConstFourBit& stored, const Weights& weights) {
  const FourBitFormat& format = weights.four_bit;
  const std::int64_t n = weights.rows;
  const std::int64_t groups = ceil_div(weights.cols, format.group_size);
  check_like({"codes"}, stored.codes, {nullptr, DType::int8, n, ceil_div(weights.cols, 2)});
  check_like({"scales"}, stored.scales, {nullptr, format.scale_type, n, groups});
  check_optional({"zeros"}, stored.zeros, format.has_zeros, {nullptr, DType::int8, n, groups});
  check_optional({"global_scales"}, stored.global_scales, format.scale_type == DType::fp8,
                 {nullptr, DType::fp32, n, 1});
}

records::Shape shape_of(const Weights& weights) {
  return {records::layout_of(weights), weights.rows, weights.cols, weights.four_bit.group_size};
}

void run_pass(const auto& pass, const Context& context) {
  const Target target = target_of(context);
  if (pass.items() == 0) return;
  if (is_gpu(target.backend)) return gpu::run(pass, context);
  cpu::for_each_range(cpu::Host(target.isa, context).executor, pass.items(), pass.values_each(),
                      [&](std::int64_t first, std::int64_t end) {
                        for (std::int64_t item = first; item < end; ++item) pass(item);
                      });
}

}  // namespace

Weights check_records(std::string_view name, Weights weights) {
  const Repacked wanted = repacked_shapes(weights.four_bit, weights.rows, weights.cols);
  weights.codes = with_plausible_stride(weights.codes);
  check_like({name, "records"}, weights.codes, wanted.records);
  check_like({name, "channel_scales"}, weights.scales, wanted.channel_scales);
  const bool has_aligned_experts = weights.code_stride % records::kLaneBytes == 0;
  if (!is_empty(weights.codes) &&
      !(has_aligned_rows(weights.codes, records::kLaneBytes) && has_aligned_experts)) {
    refuse({name, "records"}, "expected contiguous rows that start on multiples of ",
           records::kLaneBytes, " bytes, got strides [", weights.codes.row_stride, ", ",
           weights.codes.col_stride, "] from ", weights.codes.data);
  }
  weights.block = {1, std::max<std::int64_t>(weights.cols, 1)};
  // As in the other formats, a weight with no K has no scales.
  weights.scales.cols = std::min<std::int64_t>(weights.cols, 1);
  return weights;
}

}  // namespace ops

Repacked repacked_shapes(const FourBitFormat& format, std::int64_t rows, std::int64_t cols) {
  constexpr std::int64_t kMostCols = std::int64_t{1} << 27;  // A row of records stays under 2^31.
  if (rows < 0 || rows > kMaxExtent || cols < 0 || cols > kMostCols) {
    ops::refuse({"shape"}, "expected N under 2^31 and K up to 2^27, got [", rows, ", ", cols, "]");
  }
  ops::check_format(format, cols);
  return {{nullptr, DType::int8, ceil_div(rows, records::kRows),
           ceil_div(cols, records::kCols) * records::Layout::of(format, cols).bytes()},
          {nullptr, DType::fp32, rows, 1}};
}

Weight Weight::four_bit(const FourBitFormat& format, std::int64_t cols,
                        const ConstRepacked& repacked) {
  Weights weights{{repacked.records, repacked.channel_scales, {1, kMaxExtent}},
                  size_of(format.scale_type) == 1 ? Format::e2m1 : Format::uint4,
                  repacked.channel_scales.rows,
                  cols};
  weights.four_bit = format;
  return Weight(weights);
}

Weight repack(const FourBitFormat& format, std::int64_t cols, const ConstFourBit& stored,
              const Repacked& out, const Context& context) {
  const Weight weight = Weight::four_bit(format, cols, out);
  const Weights weights = ops::check_matrix("out", weight);
  ops::check_stored(stored, weights);
  const auto check_output = [&](const ops::Name& name, const Matrix& written, const Matrix& other) {
    ops::check_writable(name, written,
                        {{{"out"}, other},
                         {{"codes"}, stored.codes},
                         {{"scales"}, stored.scales},
                         {{"zeros"}, stored.zeros},
                         {{"global_scales"}, stored.global_scales}});
  };
  check_output({"out", "records"}, out.records, out.channel_scales);
  check_output({"out", "channel_scales"}, out.channel_scales, {});
  ops::run_pass(records::ChooseChannelScales{stored, out.channel_scales}, context);
  ops::run_pass(records::FillRecords{ops::shape_of(weights), stored, out}, context);
  return weight;
}

void unpack(const Weight& weight, const FourBit& out, const Context& context) {
  const Weights weights = ops::check_matrix("weight", weight);
  if (const auto& description = format::description_of(weights.format); !description.has_records) {
    ops::refuse({"weight"}, "expected INT4, MXFP4 or NVFP4, got ", description.name);
  }
  ops::check_stored(out, weights);
  const std::array<ops::NamedMatrix, 4> written = {{{{"codes"}, out.codes},
                                                    {{"scales"}, out.scales},
                                                    {{"zeros"}, out.zeros},
                                                    {{"global_scales"}, out.global_scales}}};
  for (const auto* each = written.begin(); each != written.end(); ++each) {
    ops::check_apart(*each, "weight", weights);
    std::for_each(written.begin(), each, [&](const ops::NamedMatrix& other) {
      ops::check_writable(each->name, each->matrix, {other});
    });
  }
  ops::run_pass(records::EmptyRecords{ops::shape_of(weights), {weights.codes, weights.scales}, out},
                context);
}

}  // namespace octavo

#include "ops/validate.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"

namespace octavo::ops {
namespace {

bool overlaps_itself(const ConstMatrix& matrix) {
  const std::int64_t down = std::abs(matrix.row_stride);
  const std::int64_t across = std::abs(matrix.col_stride);
  if (down == 0 && across == 0) return matrix.rows * matrix.cols > 1;
  // The shortest walk down and the shortest walk across that cover the same distance.
  const std::int64_t unit = std::gcd(down, across);
  return across / unit < matrix.rows && down / unit < matrix.cols;
}

/// A matrix's bytes: `lines` runs of `length`, `pitch` apart.
struct Footprint {
  std::intptr_t begin;
  std::int64_t length;
  std::int64_t pitch;
  std::int64_t lines;

  std::intptr_t end() const { return begin + (lines - 1) * pitch + length; }
};

Footprint footprint_of(ConstMatrix matrix) {
  if (matrix.rows > 1 && std::abs(matrix.row_stride) < std::abs(matrix.col_stride)) {
    std::swap(matrix.rows, matrix.cols);
    std::swap(matrix.row_stride, matrix.col_stride);
  }
  const std::int64_t size = size_of(matrix.dtype);
  const void* lowest = address_of(matrix, matrix.row_stride < 0 ? matrix.rows - 1 : 0,
                                  matrix.col_stride < 0 ? matrix.cols - 1 : 0);
  return {.begin = reinterpret_cast<std::intptr_t>(lowest),
          .length = ((matrix.cols - 1) * std::abs(matrix.col_stride) + 1) * size,
          .pitch = matrix.rows > 1 ? std::abs(matrix.row_stride) * size : 0,
          .lines = matrix.rows};
}

/// Errs towards true, but tells apart different columns of one buffer.
bool may_overlap(const Footprint& first, const Footprint& second) {
  if (first.end() <= second.begin || second.end() <= first.begin) return false;
  const std::int64_t period = std::gcd(first.pitch, second.pitch);
  if (period == 0) return true;
  const std::int64_t gap = ((second.begin - first.begin) % period + period) % period;
  return gap < first.length || gap + second.length > period;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Name& name) {
  return stream << name.argument << (name.member.empty() ? "" : ".") << name.member;
}

void check_view(const Name& name, const ConstMatrix& matrix) {
  if (std::min(matrix.rows, matrix.cols) < 0 || std::max(matrix.rows, matrix.cols) > kMaxExtent) {
    refuse(name, "expected extents from 0 to 2^31 - 1, got [", matrix.rows, ", ", matrix.cols, "]");
  }
  if (is_empty(matrix)) return;
  if (matrix.data == nullptr) refuse(name, "expected data, got a null pointer");
  if (reinterpret_cast<std::uintptr_t>(matrix.data) % size_of(matrix.dtype) != 0) {
    refuse(name, "expected an address aligned for ", name_of(matrix.dtype), ", got ", matrix.data);
  }
}

void check_shape(const Name& name, const ConstMatrix& matrix, std::int64_t rows,
                 std::int64_t cols) {
  if (matrix.rows != rows || matrix.cols != cols) {
    refuse(name, "expected shape [", rows, ", ", cols, "], got [", matrix.rows, ", ", matrix.cols,
           "]");
  }
}

void check_block(const Name& name, const Block& block) {
  if (block.rows < 1 || block.cols < 1) {
    refuse(name, "expected positive sizes, got [", block.rows, ", ", block.cols, "]");
  }
}

void check_row_blocks(const Name& name, const Block& block) {
  if (block.rows != 1) refuse(name, "expected a height of 1, got ", block.rows);
}

void check_max_sms(int max_sms) {
  if (max_sms < 0) refuse({"max_sms"}, "expected a positive count, or 0 for all, got ", max_sms);
}

void check_typed(const Name& name, const ConstMatrix& matrix, DType dtype) {
  if (matrix.dtype != dtype) {
    refuse(name, "expected ", name_of(dtype), ", got ", name_of(matrix.dtype));
  }
  check_view(name, matrix);
}

void check_indices(const Name& name, const ConstMatrix& matrix) {
  if (matrix.dtype != DType::int32 && matrix.dtype != DType::int64) {
    refuse(name, "expected int32 or int64, got ", name_of(matrix.dtype));
  }
  check_view(name, matrix);
}

void check_floats(const Name& name, const ConstMatrix& matrix) {
  if (matrix.dtype != DType::bf16 && matrix.dtype != DType::fp16 && matrix.dtype != DType::fp32) {
    refuse(name, "expected bf16, fp16 or fp32, got ", name_of(matrix.dtype));
  }
  check_view(name, matrix);
}

ConstQuantized check_quantized(std::string_view name, ConstQuantized matrix, DType dtype) {
  const ConstMatrix& codes = matrix.codes;
  Block& block = matrix.block;
  check_typed({name, "codes"}, codes, dtype);
  check_typed({name, "scales"}, matrix.scales, DType::fp32);
  check_block({name, "block"}, block);
  check_shape({name, "scales"}, matrix.scales, ceil_div(codes.rows, block.rows),
              ceil_div(codes.cols, block.cols));
  block.rows = std::min(block.rows, std::max<std::int64_t>(codes.rows, 1));
  block.cols = std::min(block.cols, std::max<std::int64_t>(codes.cols, 1));
  return matrix;
}

void check_int8_rows(std::string_view name, const ConstInt8Rows& rows) {
  check_typed({name, "codes"}, rows.codes, DType::int8);
  check_floats({name, "scales"}, rows.scales);
  check_shape({name, "scales"}, rows.scales, rows.codes.rows, 1);
  if (is_empty(rows.sums) && rows.sums.data == nullptr) return;
  check_floats({name, "sums"}, rows.sums);
  check_shape({name, "sums"}, rows.sums, rows.codes.rows, 1);
}

ConstMatrix span_of(const ConstMatrix& first, std::int64_t count, std::int64_t stride) {
  if (is_empty(first) || count == 0) return {};
  const Footprint one = footprint_of(first);
  const std::int64_t reach = (count - 1) * stride * size_of(first.dtype);
  const auto* data = static_cast<const std::byte*>(first.data);
  const std::int64_t lowest = one.begin - reinterpret_cast<std::intptr_t>(data);
  return {data + lowest + std::min<std::int64_t>(reach, 0), DType::fp8, 1,
          one.end() - one.begin + std::abs(reach)};
}

void check_workspace(std::span<std::byte> workspace, std::size_t bytes,
                     std::initializer_list<NamedMatrix> others) {
  if (workspace.size() < bytes) {
    refuse({"workspace"}, "expected ", bytes, " bytes, got ", workspace.size());
  }
  if (bytes > 0 && workspace.data() == nullptr) {
    refuse({"workspace"}, "expected data, got a null pointer");
  }
  check_writable({"workspace"}, {workspace.data(), DType::fp8, 1, static_cast<std::int64_t>(bytes)},
                 others);
}

void check_writable(const Name& name, const ConstMatrix& out,
                    std::initializer_list<NamedMatrix> others) {
  if (is_empty(out)) return;
  if (overlaps_itself(out)) {
    refuse(name, "expected each element to have its own address, got strides [", out.row_stride,
           ", ", out.col_stride, "]");
  }
  const Footprint written = footprint_of(out);
  for (const NamedMatrix& other : others) {
    if (!is_empty(other.matrix) && may_overlap(written, footprint_of(other.matrix))) {
      refuse(name, "expected memory of its own, but it overlaps ", other.name);
    }
  }
}

}  // namespace octavo::ops

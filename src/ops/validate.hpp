// Argument checks. Each throws `InvalidArgument` with the name, what was expected and what came.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <sstream>
#include <string_view>

#include "octavo/error.hpp"
#include "octavo/int8.hpp"
#include "octavo/matrix.hpp"

namespace octavo::ops {

/// An argument or one of its members, such as `a.scales`. Only an error joins the two.
struct Name {
  std::string_view argument;
  std::string_view member{};
};

std::ostream& operator<<(std::ostream& stream, const Name& name);

template <class... Parts>
[[noreturn]] void refuse(const Name& name, const Parts&... parts) {
  std::ostringstream message;
  message << name << ": ";
  (message << ... << parts);
  throw InvalidArgument(message.str());
}

/// Extents within the limits, and data where there are elements.
void check_view(const Name& name, const ConstMatrix& matrix);
void check_shape(const Name& name, const ConstMatrix& matrix, std::int64_t rows, std::int64_t cols);
void check_block(const Name& name, const Block& block);
void check_row_blocks(const Name& name, const Block& block);
void check_max_sms(int max_sms);

void check_typed(const Name& name, const ConstMatrix& matrix, DType dtype);

/// A well-formed int32 or int64 matrix.
void check_indices(const Name& name, const ConstMatrix& matrix);

/// A well-formed bf16, fp16 or fp32 matrix.
void check_floats(const Name& name, const ConstMatrix& matrix);

/// Well-formed codes and scales. Returns them with blocks cut down to the matrix's size.
ConstQuantized check_quantized(std::string_view name, ConstQuantized matrix,
                               DType dtype = DType::fp8);

/// Well-formed codes and scales, and sums if there are any.
void check_int8_rows(std::string_view name, const ConstInt8Rows& rows);

struct NamedMatrix {
  Name name;
  ConstMatrix matrix;
};

inline NamedMatrix as_named(std::span<std::byte> workspace) {
  return {{"workspace"}, {workspace.data(), DType::int8, 1, std::ssize(workspace)}};
}

/// An optional matrix is left out by giving it neither data nor elements.
inline bool is_given(const ConstMatrix& matrix) {
  return matrix.data != nullptr || (matrix.rows != 0 && matrix.cols != 0);
}

/// `out` overlaps neither itself nor any of `others`.
void check_writable(const Name& name, const ConstMatrix& out,
                    std::initializer_list<NamedMatrix> others);

/// `workspace` has `bytes`, and those overlap none of `others`.
void check_workspace(std::span<std::byte> workspace, std::size_t bytes,
                     std::initializer_list<NamedMatrix> others);

/// The bytes from the lowest element to the highest of `count` matrices, as one row.
ConstMatrix span_of(const ConstMatrix& first, std::int64_t count = 1, std::int64_t stride = 0);

}  // namespace octavo::ops

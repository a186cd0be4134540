// The operators that move 4-bit weights between their stored form and records.
#include "four_bit.hpp"

#include <tuple>

#include "numeric/view.hpp"
#include "weight.hpp"

namespace octavo::binding {
namespace {

using std::int64_t;

constexpr int64_t kHasZeros = 1 << 8;
constexpr int64_t kHasCloseScales = 1 << 9;
constexpr int kScaleTypeShift = 10;

/// Plain bytes are E8M0.
DType scale_type_of(ScalarType type) {
  if (type == ScalarType::Byte) return DType::e8m0;
  return type == ScalarType::Float8_e4m3fn ? DType::fp8 : float_dtype_of({"scales"}, type);
}

int64_t format_argument(ScalarType scale_type, bool has_zeros, bool has_close_scales) {
  const DType type = scale_type_of(scale_type);
  const auto index = static_cast<int64_t>(Weight::four_bit({0, type}, 0, {}).parts().format);
  return index | (has_zeros ? kHasZeros : 0) | (has_close_scales ? kHasCloseScales : 0) |
         static_cast<int64_t>(type) << kScaleTypeShift;
}

std::tuple<int64_t, int64_t> records_shape(int64_t format, int64_t rows, int64_t cols,
                                           int64_t group_size) {
  const Matrix records =
      repacked_shapes(four_bit_format_of("weight", format, group_size), rows, cols).records;
  return {records.rows, records.cols};
}

enum class Direction : std::uint8_t { repack, unpack };

template <Direction kDirection>
void move_op(const Tensor& records, const Tensor& channel_scales, int64_t format_argument,
             int64_t cols, int64_t group_size, const Tensor& codes, const Tensor& scales,
             const OptionalTensor& zeros, const OptionalTensor& global_scales) {
  Call call({"records"}, records);
  const auto bytes = [&](const Name& name, const Tensor& tensor) {
    check_type(name, tensor, ScalarType::Byte, "uint8");
    return call.view(name, tensor, DType::int8);
  };
  const Repacked repacked{call.int8({"records"}, records),
                          call.floats({"channel_scales"}, channel_scales)};
  if (call.has_copies()) ops::refuse({"records"}, "expected an aligned matrix, got another view");
  FourBit stored{bytes({"codes"}, codes),
                 call.view({"scales"}, scales, scale_type_of(scales.scalar_type()))};
  if (zeros) stored.zeros = bytes({"zeros"}, *zeros);
  if (global_scales) stored.global_scales = call.floats({"global_scales"}, *global_scales);
  const FourBitFormat format = four_bit_format_of("weight", format_argument, group_size);
  if constexpr (kDirection == Direction::repack) {
    repack(format, cols, stored, repacked, call.context());
  } else {
    if (call.has_copies()) ops::refuse({"out"}, "expected aligned matrices, got other views");
    unpack(Weight::four_bit(format, cols, repacked), stored, call.context());
  }
}

void implement(torch::stable::detail::StableLibrary& library) {
  library.impl("repack", TORCH_BOX(&move_op<Direction::repack>));
  library.impl("unpack", TORCH_BOX(&move_op<Direction::unpack>));
}

}  // namespace

FourBitFormat four_bit_format_of(std::string_view name, int64_t format, int64_t group_size) {
  const int64_t type = format >> kScaleTypeShift;
  if (type < 0 || type > static_cast<int64_t>(DType::e8m0)) {
    ops::refuse({name, "format"}, "expected a known type of scales, got index ", type);
  }
  return {group_size, static_cast<DType>(type), (format & kHasZeros) != 0,
          (format & kHasCloseScales) != 0};
}

STABLE_TORCH_LIBRARY_FRAGMENT(octavo, library) {
  library.def(
      "four_bit_format(ScalarType scale_type, bool has_zeros, bool has_close_scales) -> int");
  library.def("records_shape(int format, int rows, int cols, int group_size) -> (int, int)");
  library.def(
      "repack(Tensor(a!) records, Tensor(b!) channel_scales, int format, SymInt cols, "
      "SymInt group_size, Tensor codes, Tensor scales, Tensor? zeros, Tensor? global_scales) -> "
      "()");
  library.def(
      "unpack(Tensor records, Tensor channel_scales, int format, SymInt cols, SymInt group_size, "
      "Tensor(a!) codes, Tensor(b!) scales, Tensor(c!)? zeros, Tensor(d!)? global_scales) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CompositeExplicitAutograd, library) {
  library.impl("four_bit_format", TORCH_BOX(&format_argument));
  library.impl("records_shape", TORCH_BOX(&records_shape));
}

STABLE_TORCH_LIBRARY_IMPL(octavo, CPU, library) { implement(library); }
STABLE_TORCH_LIBRARY_IMPL(octavo, CUDA, library) { implement(library); }

}  // namespace octavo::binding

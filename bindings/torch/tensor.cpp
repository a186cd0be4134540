#include "tensor.hpp"

#include <algorithm>
#include <span>
#include <string>

#include "numeric/integer.hpp"
#include "numeric/view.hpp"
#include "octavo/error.hpp"
#include "plan/request.hpp"
#include "torch_threads.hpp"

namespace octavo::binding {
namespace {

std::string to_text(const torch::stable::Device& device) {
  if (device.is_cuda()) return "cuda:" + std::to_string(device.index());
  return device.is_cpu() ? "cpu" : "another kind of device";
}

Shape contiguous_strides(Sizes sizes) {
  Shape strides(sizes.size(), 1);
  for (std::size_t axis = sizes.size() - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * std::max<std::int64_t>(sizes[axis], 1);
  }
  return strides;
}

/// False if each axis steps over the whole reach of those with smaller strides.
bool may_overlap_itself(const Tensor& tensor) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) > 1) axes.emplace_back(tensor.stride(axis), tensor.size(axis));
  }
  std::ranges::sort(axes);
  std::int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

/// The bytes from a tensor's first element to its last, as one row.
ConstMatrix span_of(const Tensor& tensor) {
  if (tensor.numel() == 0) return {};
  std::int64_t elements = 1;
  for (std::int64_t axis = 0; axis < tensor.dim(); ++axis) {
    elements += tensor.stride(axis) * (tensor.size(axis) - 1);
  }
  const auto size = static_cast<std::int64_t>(tensor.element_size());
  return {tensor.data_ptr(), DType::fp8, 1, elements * size};
}

/// A tensor mapped from a checkpoint can start at any byte.
bool is_aligned(const void* data, DType dtype) {
  return reinterpret_cast<std::uintptr_t>(data) % size_of(dtype) == 0;
}

void check_quantized_types(std::string_view name, const Tensor& codes, const Tensor& scales,
                           const Block& block, DType dtype) {
  const bool is_float = dtype == DType::fp8;
  check_type({name, "codes"}, codes, is_float ? ScalarType::Float8_e4m3fn : ScalarType::Char,
             is_float ? "float8_e4m3fn" : "int8");
  check_type({name, "scales"}, scales, ScalarType::Float, "fp32");
  ops::check_block({name, "block"}, block);
}

Context context_of(const torch::stable::Device& device) {
  if (device.is_cuda()) return Context::cuda(device.index(), current_stream(device.index()));
  static TorchThreads threads;
  return Context::cpu(threads);
}

}  // namespace

std::string to_text(Sizes sizes) {
  std::string text;
  for (const std::int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

DType float_dtype_of(const Name& name, ScalarType type) {
  if (type == ScalarType::BFloat16) return DType::bf16;
  if (type == ScalarType::Half) return DType::fp16;
  if (type == ScalarType::Float) return DType::fp32;
  ops::refuse(name, "expected bf16, fp16 or fp32, got ", toString(type));
}

Shape with_last_axis(Sizes sizes, std::int64_t last) {
  Shape shape(sizes.begin(), sizes.end());
  shape.back() = last;
  return shape;
}

void check_type(const Name& name, const Tensor& tensor, ScalarType type, const char* expected) {
  if (tensor.scalar_type() != type) {
    ops::refuse(name, "expected ", expected, ", got ", toString(tensor.scalar_type()));
  }
}

void check_sizes(const Name& name, const Tensor& tensor, Sizes expected) {
  if (!tensor.sizes().equals(expected)) {
    ops::refuse(name, "expected shape ", to_text(expected), ", got ", to_text(tensor.sizes()));
  }
}

void check_axes(const Name& name, const Tensor& tensor, std::int64_t least, std::int64_t most) {
  const std::int64_t axes = tensor.dim();
  if (axes < least || axes > most) {
    ops::refuse(name, "expected ", least, least == most ? "" : " or more", " axes, got shape ",
                to_text(tensor.sizes()));
  }
}

Call::Call(const Name& name, const Tensor& leader)
    : leader_name_(name), device_(leader.device()), context_(context_of(device_)) {}

void Call::check_device(const Name& name, const Tensor& tensor) const {
  if (const torch::stable::Device device = tensor.device(); !(device == device_)) {
    ops::refuse(name, "expected a tensor on ", to_text(device_), " like ", leader_name_,
                ", got one on ", to_text(device));
  }
}

std::optional<Matrix> Call::try_view(const Name& name, const Tensor& tensor, DType dtype) const {
  check_device(name, tensor);
  check_axes(name, tensor, 1);
  const Sizes sizes = tensor.sizes();
  const Sizes strides = tensor.strides();
  Matrix matrix{tensor.data_ptr(), dtype, 1, sizes.back(), sizes.back(), strides.back()};
  bool viewable = is_aligned(matrix.data, dtype);
  for (int axis = static_cast<int>(sizes.size()) - 2; axis >= 0; --axis) {
    if (matrix.rows == 1 && (sizes[axis] != 1 || axis + 2 == std::ssize(sizes))) {
      matrix.row_stride = strides[axis];
    }
    viewable = viewable && (sizes[axis] == 1 || strides[axis] == matrix.rows * matrix.row_stride);
    matrix.rows *= sizes[axis];
  }
  if (viewable || matrix.rows == 0 || matrix.cols == 0) return matrix;
  return std::nullopt;
}

Matrix Call::view(const Name& name, const Tensor& tensor, DType dtype) {
  viewed_.at(viewed_count_++) = {name, &tensor};
  std::optional<Matrix> matrix = try_view(name, tensor, dtype);
  if (!matrix) matrix = try_view(name, copy(tensor), dtype);
  return matrix.value_or(Matrix{});  // A fresh copy always has a view.
}

const Tensor& Call::copy(const Tensor& tensor) {
  Tensor& result = temporaries_.emplace_back(empty(tensor.sizes(), tensor.scalar_type()));
  torch::stable::copy_(result, tensor);
  return result;
}

ConstMatrix Call::on_fast_path(const Name& name, const Tensor& codes, const ConstMatrix& view) {
  if (!device_.is_cuda() || is_empty(view) || plan::has_copyable_rows(view)) return view;
  // The last row is padded too, as compute-sanitizer counts all 16 bytes of a shortened `cp.async`.
  const std::int64_t pitch = round_up(codes.sizes().back(), 16);
  Tensor padded = empty(with_last_axis(codes.sizes(), pitch), codes.scalar_type());
  Tensor& rows =
      temporaries_.emplace_back(torch::stable::narrow(padded, -1, 0, codes.sizes().back()));
  torch::stable::copy_(rows, codes);
  Matrix matrix = try_view(name, rows, view.dtype).value_or(Matrix{});
  matrix.row_stride = pitch;  // A vector has no stride that says so.
  return matrix;
}

void Call::check_apart(const Name& name, const Tensor& out) const {
  if (may_overlap_itself(out)) {
    ops::refuse(name, "expected each element to have its own address, got strides ",
                to_text(out.strides()));
  }
  for (const auto& [other_name, other] : std::span(viewed_).first(viewed_count_)) {
    if (other->get() == out.get()) continue;  // One argument that is both read and written.
    ops::check_writable(name, span_of(out), {{other_name, span_of(*other)}});
  }
}

Matrix Call::floats(const Name& name, const Tensor& tensor) {
  return view(name, tensor, float_dtype_of(name, tensor.scalar_type()));
}

Quantized Call::quantized(std::string_view name, const Tensor& codes, const Tensor& scales,
                          const Block& block, DType dtype) {
  check_quantized_types(name, codes, scales, block, dtype);
  const Matrix code_view = view({name, "codes"}, codes, dtype);
  ops::check_view({name, "codes"}, code_view);
  check_sizes({name, "scales"}, scales, scales_shape(codes.sizes(), block));
  return {code_view, view({name, "scales"}, scales, DType::fp32), block};
}

Matrix Call::int8(const Name& name, const Tensor& tensor) {
  check_type(name, tensor, ScalarType::Char, "int8");
  return view(name, tensor, DType::int8);
}

ConstMatrix Call::dense(const Tensor& tensor, ConstMatrix view) {
  if (view.rows == 1) view.row_stride = view.cols;
  if (view.row_stride == view.cols && has_aligned_rows(view, 16)) return view;
  return {copy(tensor).data_ptr(), view.dtype, view.rows, view.cols};
}

Matrix Call::column(const Name& name, const Tensor& tensor, Sizes codes) {
  if (!tensor.sizes().equals(codes.slice(0, codes.size() - 1))) {
    check_sizes(name, tensor, with_last_axis(codes, 1));
  }
  const std::int64_t rows = tensor.numel();
  if (tensor.dim() == 0) {
    check_device(name, tensor);
    return {tensor.data_ptr(), float_dtype_of(name, tensor.scalar_type()), 1, 1};
  }
  Matrix matrix = floats(name, tensor);
  if (matrix.cols == 1) return matrix;
  if (matrix.rows > 1 && matrix.row_stride != matrix.cols * matrix.col_stride) {
    return {copy(tensor).data_ptr(), matrix.dtype, rows, 1};
  }
  return {matrix.data, matrix.dtype, rows, 1, matrix.col_stride};
}

ConstInt8Rows Call::int8_rows(std::string_view name, const Tensor& codes, const Tensor& scales,
                              const std::optional<Tensor>& sums) {
  return {int8({name, "codes"}, codes), column({name, "scales"}, scales, codes.sizes()),
          sums ? column({name, "sums"}, *sums, codes.sizes()) : Matrix{}};
}

Matrix Call::indices(const Name& name, const Tensor& tensor) {
  const ScalarType type = tensor.scalar_type();
  if (type != ScalarType::Int && type != ScalarType::Long) {
    ops::refuse(name, "expected int32 or int64, got ", toString(type));
  }
  return view(name, tensor, type == ScalarType::Int ? DType::int32 : DType::int64);
}

std::pair<ConstMatrix, std::int64_t> Call::stack(const Name& name, const Tensor& tensor,
                                                 DType dtype) {
  check_device(name, tensor);
  viewed_.at(viewed_count_++) = {name, &tensor};
  const Tensor& aligned = is_aligned(tensor.data_ptr(), dtype) ? tensor : copy(tensor);
  const Sizes sizes = aligned.sizes();
  const Sizes strides = aligned.strides();
  return {{aligned.data_ptr(), dtype, sizes[1], sizes[2], strides[1], strides[2]}, strides[0]};
}

Experts Call::experts(std::string_view name, const Tensor& codes, const Tensor& scales,
                      const Block& block, DType dtype) {
  check_quantized_types(name, codes, scales, block, dtype);
  check_axes({name}, codes, 3, 3);
  check_sizes({name, "scales"}, scales, scales_shape(codes.sizes(), block));
  const auto [first_codes, code_stride] = stack({name, "codes"}, codes, dtype);
  const auto [first_scales, scale_stride] = stack({name, "scales"}, scales, DType::fp32);
  return {{first_codes, first_scales, block}, codes.size(0), code_stride, scale_stride};
}

std::span<std::byte> Call::workspace(std::size_t bytes) {
  if (bytes == 0) return {};
  if (device_.is_cuda()) workspace_ = try_allocate(device_.index(), bytes);
  if (workspace_) return {workspace_.get(), bytes};
  const Tensor& tensor =
      temporaries_.emplace_back(empty({static_cast<std::int64_t>(bytes)}, ScalarType::Byte));
  return {static_cast<std::byte*>(tensor.data_ptr()), bytes};
}

Tensor Call::empty(Sizes sizes, ScalarType type, Shape strides) const {
  if (strides.empty()) strides = contiguous_strides(sizes);
  const auto type_code = static_cast<std::int32_t>(torch::stable::detail::from(type));
  AtenTensorHandle handle = nullptr;
  const AOTITorchError status = aoti_torch_empty_strided(
      std::ssize(sizes), sizes.data(), strides.data(), type_code,
      device_.is_cuda() ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu(),
      device_.index(), &handle);
  if (status != AOTI_TORCH_SUCCESS) {
    throw DeviceError("out of memory on " + to_text(device_) + " for a tensor of shape " +
                      to_text(sizes));
  }
  return Tensor(handle);
}

bool crosses_matrices(Sizes codes, const Block& block) {
  return codes.size() > 2 && codes.end()[-2] % block.rows != 0;
}

Shape scales_shape(Sizes codes, const Block& block) {
  Shape shape = with_last_axis(codes, ceil_div(codes.back(), block.cols));
  if (shape.size() > 1) shape.end()[-2] = ceil_div(shape.end()[-2], block.rows);
  return shape;
}

}  // namespace octavo::binding

// From PyTorch tensors to Octavo's views.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "numeric/integer.hpp"
#include "octavo/context.hpp"
#include "octavo/grouped.hpp"
#include "octavo/matrix.hpp"
#include "ops/validate.hpp"
#include "torch_cuda.hpp"

namespace octavo::binding {

using ops::Name;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;
using Shape = std::vector<std::int64_t>;

std::string to_text(Sizes sizes);

DType float_dtype_of(const Name& name, ScalarType type);

void check_type(const Name& name, const Tensor& tensor, ScalarType type, const char* expected);
void check_sizes(const Name& name, const Tensor& tensor, Sizes expected);
void check_axes(const Name& name, const Tensor& tensor, std::int64_t least,
                std::int64_t most = std::numeric_limits<std::int64_t>::max());

Shape with_last_axis(Sizes sizes, std::int64_t last);

/// Blocks cover the last two axes, and start afresh in each matrix of a stack.
Shape scales_shape(Sizes codes, const Block& block);

/// Whether a block would span two matrices of a stack, were the stack read as one tall matrix.
bool crosses_matrices(Sizes codes, const Block& block);

/// For a cap that PyTorch passes in 64 bits.
inline int narrowed(std::int64_t value) {
  return static_cast<int>(std::clamp(value, -kMaxExtent, kMaxExtent));
}

/// One call's device and stream. Every tensor of the call passes through it, and must stay in
/// place until `update`.
class Call {
 public:
  /// The call runs where `leader` lies, on that device's current stream.
  Call(const Name& name, const Tensor& leader);

  const Context& context() const { return context_; }

  void check_device(const Name& name, const Tensor& tensor) const;

  /// The tensor with its leading axes merged into rows, if its strides and alignment allow that.
  std::optional<Matrix> try_view(const Name& name, const Tensor& tensor, DType dtype) const;

  /// A tensor that this call made always has a view.
  Matrix fresh_view(const Tensor& tensor, DType dtype) const {
    return try_view({"out"}, tensor, dtype).value_or(Matrix{});
  }

  /// These fall back on a contiguous copy, which lives as long as the call.
  Matrix view(const Name& name, const Tensor& tensor, DType dtype);
  Matrix floats(const Name& name, const Tensor& tensor);
  Quantized quantized(std::string_view name, const Tensor& codes, const Tensor& scales,
                      const Block& block, DType dtype = DType::fp8);

  /// Also refuses at once an extent that is too large to allocate results for.
  Matrix checked_floats(const Name& name, const Tensor& tensor) {
    const Matrix matrix = floats(name, tensor);
    ops::check_floats(name, matrix);
    return matrix;
  }

  Matrix int8(const Name& name, const Tensor& tensor);

  /// A tensor's view if that is contiguous from a multiple of 16 bytes, or else a copy's.
  ConstMatrix dense(const Tensor& tensor, ConstMatrix view);

  /// One floating-point value for each row of `codes`, with or without a last axis of 1.
  Matrix column(const Name& name, const Tensor& tensor, Sizes codes);
  ConstInt8Rows int8_rows(std::string_view name, const Tensor& codes, const Tensor& scales,
                          const std::optional<Tensor>& sums);
  Matrix indices(const Name& name, const Tensor& tensor);
  Experts experts(std::string_view name, const Tensor& codes, const Tensor& scales,
                  const Block& block, DType dtype = DType::fp8);

  /// The first matrix of a tensor with three axes, and the stride to the next.
  std::pair<ConstMatrix, std::int64_t> stack(const Name& name, const Tensor& tensor, DType dtype);

  /// Has `compute` fill a new floating-point tensor.
  template <class Compute>
  Tensor fill_new(Sizes sizes, ScalarType type, const Compute& compute) const {
    const DType dtype = float_dtype_of({"out_dtype"}, type);
    Tensor out = empty(sizes, type);
    compute(fresh_view(out, dtype));
    return out;
  }

  /// Has `compute` update a floating-point tensor, by way of a copy if it has no view.
  template <class Compute>
  void update(const Name& name, Tensor tensor, Sizes sizes, const Compute& compute) {
    check_sizes(name, tensor, sizes);
    const DType dtype = float_dtype_of(name, tensor.scalar_type());
    if (const auto view = try_view(name, tensor, dtype)) return compute(*view);
    check_apart(name, tensor);
    const Tensor stand_in = copy(tensor);
    compute(fresh_view(stand_in, dtype));
    torch::stable::copy_(tensor, stand_in);
  }

  template <class Compute>
  void update_if_given(const Name& name, const std::optional<Tensor>& tensor, Sizes sizes,
                       const Compute& compute) {
    if (tensor) {
      update(name, *tensor, sizes, [&](const Matrix& view) { compute(view); });
    } else {
      compute(std::nullopt);
    }
  }

  /// The view of these activations, or of a copy if only the slow kernel could read them. Otherwise
  /// the layout of a batch could send its rows to another kernel than they take alone.
  ConstMatrix on_fast_path(const Name& name, const Tensor& codes, const ConstMatrix& view);

  /// Scratch memory, at most once a call. PyTorch's allocator orders reuse by stream, so it can be
  /// returned while the kernels still run.
  std::span<std::byte> workspace(std::size_t bytes);

  bool has_copies() const { return !temporaries_.empty(); }

  /// An uninitialised tensor with at least one axis; contiguous unless `strides` are given.
  Tensor empty(Sizes sizes, ScalarType type, Shape strides = {}) const;

 private:
  static constexpr int kMostTensors = 16;

  /// For an output that has no view: it overlaps neither itself nor any tensor viewed so far.
  void check_apart(const Name& name, const Tensor& out) const;

  const Tensor& copy(const Tensor& tensor);

  Name leader_name_;
  torch::stable::Device device_;
  Context context_;
  std::array<std::pair<Name, const Tensor*>, kMostTensors> viewed_{};
  int viewed_count_ = 0;
  std::vector<Tensor> temporaries_;
  DeviceMemory workspace_;
};

}  // namespace octavo::binding

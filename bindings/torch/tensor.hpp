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
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;
using Shape = std::vector<std::int64_t>;

std::string to_text(Sizes sizes);

DType float_dtype_of(const Name& name, ScalarType type);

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

  /// The tensor with its leading axes merged into rows, if its strides and alignment allow that.
  std::optional<Matrix> try_view(const Name& name, const Tensor& tensor, DType dtype) const;

  /// These fall back on a contiguous copy, which lives as long as the call.
  Matrix view(const Name& name, const Tensor& tensor, DType dtype);
  Matrix floats(const Name& name, const Tensor& tensor);
  Quantized quantized(std::string_view name, const Tensor& codes, const Tensor& scales,
                      const Block& block);
  Matrix indices(const Name& name, const Tensor& tensor);
  Experts experts(std::string_view name, const Tensor& codes, const Tensor& scales,
                  const Block& block);

  /// Has `compute` fill a new floating-point tensor.
  template <class Compute>
  Tensor fill_new(Sizes sizes, ScalarType type, const Compute& compute) const {
    const DType dtype = float_dtype_of({"out_dtype"}, type);
    Tensor out = empty(sizes, type);
    compute(try_view({"out"}, out, dtype).value_or(Matrix{}));  // A new tensor always has a view.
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
    compute(try_view(name, stand_in, dtype).value_or(Matrix{}));
    torch::stable::copy_(tensor, stand_in);
  }

  /// The view of these FP8 codes, or of a copy if only the slow kernel could read them. Otherwise
  /// the layout of a batch could send its rows to another kernel than they take alone.
  ConstMatrix on_fast_path(const Name& name, const Tensor& codes, const ConstMatrix& view);

  /// Scratch memory, at most once a call. PyTorch's allocator orders reuse by stream, so it can be
  /// returned while the kernels still run.
  std::span<std::byte> workspace(std::size_t bytes);

  /// An uninitialised tensor with at least one axis; contiguous unless `strides` are given.
  Tensor empty(Sizes sizes, ScalarType type, Shape strides = {}) const;

 private:
  static constexpr int kMostTensors = 12;

  /// For an output that has no view: it overlaps neither itself nor any tensor viewed so far.
  void check_apart(const Name& name, const Tensor& out) const;
  void check_device(const Name& name, const Tensor& tensor) const;

  /// The first matrix of a tensor with three axes, and the stride to the next.
  std::pair<ConstMatrix, std::int64_t> stack(const Name& name, const Tensor& tensor, DType dtype);

  const Tensor& copy(const Tensor& tensor, Shape strides = {});

  Name leader_name_;
  torch::stable::Device device_;
  Context context_;
  std::array<std::pair<Name, const Tensor*>, kMostTensors> viewed_{};
  int viewed_count_ = 0;
  std::vector<Tensor> temporaries_;
  DeviceMemory workspace_;
};

}  // namespace octavo::binding

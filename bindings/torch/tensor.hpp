// From PyTorch tensors to Octavo's views.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <array>
#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "octavo/context.hpp"
#include "octavo/matrix.hpp"
#include "ops/validate.hpp"
#include "torch_cuda.hpp"

namespace octavo::binding {

using ops::Name;
using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;
using Shape = std::vector<std::int64_t>;

DType float_dtype_of(const Name& name, ScalarType type);

void check_sizes(const Name& name, const Tensor& tensor, Sizes expected);
void check_axes(const Name& name, const Tensor& tensor, std::int64_t least,
                std::int64_t most = std::numeric_limits<std::int64_t>::max());

Shape with_last_axis(Sizes sizes, std::int64_t last);

/// Blocks cover the last two axes, and start afresh in each matrix of a stack.
Shape scales_shape(Sizes codes, const Block& block);

/// Whether a block would span two matrices of a stack, were the stack read as one tall matrix.
bool crosses_matrices(Sizes codes, const Block& block);

/// One call's device and stream. Every tensor of the call passes through it, and must stay in
/// place until `check_apart`.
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

  /// A copy of FP8 codes whose rows start on 16 bytes.
  Matrix aligned_copy(const Name& name, const Tensor& codes);

  /// For an output that has no view: it overlaps neither itself nor any tensor viewed so far.
  void check_apart(const Name& name, const Tensor& out) const;

  /// Scratch memory, at most once a call. PyTorch's allocator orders reuse by stream, so it can be
  /// returned while the kernels still run.
  std::span<std::byte> workspace(std::size_t bytes);

  /// An uninitialised tensor with at least one axis; contiguous unless `strides` are given.
  Tensor empty(Sizes sizes, ScalarType type, Shape strides = {}) const;

 private:
  static constexpr int kMostTensors = 8;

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

// A mixture-of-experts layer, for callers inside the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "octavo/moe.hpp"
#include "ops/linear.hpp"

namespace octavo::ops {

/// A checked call: five launches, with their intermediate results placed in the workspace.
class Moe {
 public:
  Moe(const ConstMatrix& x, const Routing& routing, const Weight& gate_up, const Weight& down,
      const MoeOptions& options, const Context& context, Unasked unasked);

  std::size_t workspace_bytes() const { return bytes_; }
  void run(const Matrix& out, std::span<std::byte> workspace);

 private:
  /// One of the two grouped matmuls.
  struct Projection {
    Problem problem;
    Quantized inputs{};  ///< The problem's `a`, for the step before it to write.
    plan::Plan plan{};
  };

  void check_shapes() const;
  void check_apart(const NamedMatrix& written) const;
  /// The type in which the problem's inputs are multiplied: FP8, or that of `x`.
  DType input_type(Problem problem, const MoeOptions& options, Unasked unasked) const;
  /// Lays out the workspace and plans the matmuls. Returns the bytes used.
  std::int64_t place(std::byte* memory);
  void run_batch(std::int64_t first, const Matrix& out) const;

  ConstMatrix x_;
  Routing routing_;
  Context context_;
  std::int64_t first_expert_;
  float limit_;
  Projection gate_up_;
  Projection down_;
  Target target_;
  std::int64_t batch_ = 0;
  std::size_t bytes_ = 0;

  std::int32_t* rows_ = nullptr;
  std::int32_t* offsets_ = nullptr;
  std::byte* matmul_workspace_ = nullptr;
};

}  // namespace octavo::ops

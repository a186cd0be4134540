// A linear layer, for callers inside the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "ops/matmul.hpp"
#include "ops/scratch.hpp"

namespace octavo::ops {

/// What a layer does when its caller names no input format.
enum class Unasked : std::uint8_t {
  choose,    ///< Quantise where that is faster.
  quantize,  ///< The calls that take `ConstQuantized` and `Int4Weight` promise to.
};

/// A checked call.
class Linear {
 public:
  /// Needs only the arguments' shapes.
  static std::size_t workspace_bytes(const ConstMatrix& x, const Weight& weight,
                                     const MatmulOptions& options);

  Linear(const ConstMatrix& x, const Weight& weight, const Matrix& out,
         const MatmulOptions& options, const Context& context, Unasked unasked);

  /// The plan for the first batch of rows, and all that it was chosen from.
  plan::Plan best_plan() const;
  std::vector<plan::Plan> all_plans() const;

  /// Unless negative, `forced` indexes `all_plans`. It is for tests and tuning, with one batch.
  void run(std::span<std::byte> workspace, std::int64_t forced = -1) const;

 private:
  /// The problem of a batch of rows, once they are quantised into the workspace.
  Problem quantized(std::int64_t first_row, std::span<std::byte> workspace = {}) const;
  /// Whether the cost model decides between quantising the inputs and leaving them as they are.
  bool has_choice() const;
  bool quantizes() const;
  /// Those of `all_plans` that leave the inputs as they are. They come first.
  std::vector<plan::Plan> plain_plans() const;
  void run_batch(Problem batch, const plan::Plan& plan) const;

  Problem plain_;  ///< With the inputs as they are.
  std::optional<DType> type_;
  bool must_quantize_;
  Scratch scratch_;
  Context context_;
  Target target_;
};

}  // namespace octavo::ops

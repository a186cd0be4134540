// A mixture-of-experts layer, for callers inside the library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "octavo/moe.hpp"
#include "ops/linear.hpp"
#include "ops/moe_checks.hpp"

namespace octavo::ops {

/// A checked call, whose tokens pass through in batches.
class Moe {
 public:
  Moe(const MoeInputs& x, const Routing& routing, const Weight& gate_up, const Weight& down,
      const MoeOptions& options, const Context& context, Unasked unasked);

  std::size_t workspace_bytes() const { return bytes_; }
  void run(const Matrix& out, std::span<std::byte> workspace) const;
  /// How the first batch runs, for tests.
  std::string describe() const;

 private:
  /// Batches are of about equal size.
  std::int64_t batch_size() const;
  /// The type in which the projection's inputs are multiplied.
  DType input_type(Projection projection, std::optional<InputFormat> format, Unasked unasked) const;
  /// The batch that starts at this token. It has no `out` yet.
  MoeProblem batch_at(std::int64_t first) const;
  std::int64_t results_per_token() const { return whole_.combines ? 1 : whole_.top_k(); }

  MoeProblem whole_;
  Context context_;
  Target target_;
  std::int64_t batch_;
  std::size_t bytes_ = 0;
};

}  // namespace octavo::ops

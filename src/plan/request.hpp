// What a planner needs to know of a problem.
#pragma once

#include <cstdint>

#include "format/table.hpp"
#include "plan/problem.hpp"
#include "plan/target.hpp"

namespace octavo::plan {

/// All that the choice of a kernel depends on.
struct Request {
  Target target;
  const char* obstacle = nullptr;  ///< Why no tuned GPU kernel can run the problem, if none can.
  format::Operands operands;
  int m = 0;
  int n = 0;
  int k = 0;
  int block_rows = 0;  ///< The weights' block.
  int block_cols = 0;
  records::Layout records;  ///< In formats that have any.
  bool has_close_scales = false;
  int experts = 0;  ///< Those who share the `m` rows in grouped work, or else 0.
  int sms = 0;      ///< How many may be used.
  bool capped = false;
  bool batch_invariant = false;
  bool awaits_quantizer = false;  ///< The tokens have yet to be quantised, which takes time.
  bool has_lone_token = false;    ///< There is one, in a layout that a matmul could quantise.

  static Request of(const Problem& problem, const Target& target);
  bool operator==(const Request&) const = default;

  bool is_grouped() const { return experts > 0; }
  /// Whether one scale covers all of K, so that it can wait for the epilogue.
  bool scales_once() const { return block_cols >= k; }
  /// Whether each aligned run of so many channels, or values of K, has one scale.
  bool channels_share_scale(int run) const { return block_rows >= n || block_rows % run == 0; }
  bool values_share_scale(int run) const { return block_cols >= k || block_cols % run == 0; }
  /// Splitting K changes the order of float sums, and the best split depends on M.
  bool may_split() const { return !batch_invariant || operands.has_exact_sums(); }
  /// A block for each of `tiles`, as far as the cap allows.
  int blocks_for(std::int64_t tiles) const;
};

/// Whether 16-byte copies, TMA's among them, can read the rows.
bool has_copyable_rows(const ConstMatrix& matrix);
/// The same for every expert's codes.
bool has_copyable_experts(const Weights& weights);

}  // namespace octavo::plan

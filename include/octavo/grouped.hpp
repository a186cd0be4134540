// Grouped matrix multiplication: each expert multiplies its own rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "octavo/context.hpp"
#include "octavo/matrix.hpp"
#include "octavo/weight.hpp"

namespace octavo {

/// One FP8 `[N, K]` matrix for each of at most 16,384 experts. Strides count elements from one
/// expert to the next; left out, they describe matrices that follow each other. `Weight::stacked`
/// describes experts in any format.
struct Experts {
  ConstQuantized first;
  std::int64_t count = 0;
  std::int64_t code_stride = first.codes.rows * first.codes.row_stride;
  std::int64_t scale_stride = first.scales.rows * first.scales.row_stride;
};

/// Which rows belong to which expert. Each argument is one row of int32 or int64, and is read on
/// the device. Make one with the functions below.
struct Groups {
  enum class Layout : std::uint8_t { ragged, offsets, masked, row_ids };

  Layout layout = Layout::ragged;
  ConstMatrix values;
  ConstMatrix starts{};

  /// Expert `e` has `counts[e]` rows from `starts[e]` on.
  static constexpr Groups ragged(const ConstMatrix& starts, const ConstMatrix& counts) {
    return {Layout::ragged, counts, starts};
  }

  /// The `E + 1` rows at which the experts begin and end. A leading 0 may be left out.
  static constexpr Groups offsets(const ConstMatrix& offsets) { return {Layout::offsets, offsets}; }

  /// The rows are shared out equally, and expert `e` has the first `counts[e]` of its share.
  static constexpr Groups masked(const ConstMatrix& counts) { return {Layout::masked, counts}; }

  /// An expert for each row, or -1. Each run of one expert starts on a multiple of 128.
  static constexpr Groups row_ids(const ConstMatrix& ids) { return {Layout::row_ids, ids}; }
};

struct GroupedOptions {
  bool batch_invariant = false;  ///< A row's bits depend on no count and on no other row.
  int max_sms = 0;               ///< The most SMs that the matmul occupies; 0 means all.
  /// For FP8 rows in masked groups, the elements from one expert's first scale to the next one's.
  /// Left out, the scales' row stride says. DeepEP's need it: each expert's are column-major.
  std::optional<std::int64_t> scale_stride{};
};

/// The scratch memory that `grouped_matmul` needs: at most 32 MB.
std::size_t grouped_matmul_workspace_bytes(const ConstMatrix& a, const Weight& b,
                                           const GroupedOptions& options = {},
                                           const Context& context = {});
std::size_t grouped_matmul_workspace_bytes(const ConstQuantized& a, const Weight& b,
                                           const GroupedOptions& options = {},
                                           const Context& context = {});
std::size_t grouped_matmul_workspace_bytes(const ConstInt8Rows& a, const Weight& b,
                                           const GroupedOptions& options = {},
                                           const Context& context = {});
std::size_t grouped_matmul_workspace_bytes(const ConstQuantized& a, const Experts& b,
                                           const GroupedOptions& options = {},
                                           const Context& context = {});

/// `out[rows of e] = a[rows of e] * b[e]^T`, in bf16, fp16 or fp32. Rows of no expert may hold
/// anything, and their results are not written. Unquantised `a` is multiplied as it is. Quantised
/// `a` must suit the experts as it does in `matmul`, in blocks that are one row high. The contents
/// and alignment of `workspace` do not matter.
void grouped_matmul(const ConstMatrix& a, const Weight& b, const Groups& groups, const Matrix& out,
                    std::span<std::byte> workspace, const GroupedOptions& options = {},
                    const Context& context = {});
void grouped_matmul(const ConstQuantized& a, const Weight& b, const Groups& groups,
                    const Matrix& out, std::span<std::byte> workspace,
                    const GroupedOptions& options = {}, const Context& context = {});
void grouped_matmul(const ConstInt8Rows& a, const Weight& b, const Groups& groups,
                    const Matrix& out, std::span<std::byte> workspace,
                    const GroupedOptions& options = {}, const Context& context = {});
void grouped_matmul(const ConstQuantized& a, const Experts& b, const Groups& groups,
                    const Matrix& out, std::span<std::byte> workspace,
                    const GroupedOptions& options = {}, const Context& context = {});

/// Says how `grouped_matmul` would run with these arguments. The text is for people and may change.
std::string explain_grouped_matmul(const ConstMatrix& a, const Weight& b, const Groups& groups,
                                   const Matrix& out, const GroupedOptions& options = {},
                                   const Context& context = {});
std::string explain_grouped_matmul(const ConstQuantized& a, const Weight& b, const Groups& groups,
                                   const Matrix& out, const GroupedOptions& options = {},
                                   const Context& context = {});
std::string explain_grouped_matmul(const ConstInt8Rows& a, const Weight& b, const Groups& groups,
                                   const Matrix& out, const GroupedOptions& options = {},
                                   const Context& context = {});
std::string explain_grouped_matmul(const ConstQuantized& a, const Experts& b, const Groups& groups,
                                   const Matrix& out, const GroupedOptions& options = {},
                                   const Context& context = {});

}  // namespace octavo

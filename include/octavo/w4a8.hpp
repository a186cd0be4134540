// INT8 activations by 4-bit weights in QServe's format.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "octavo/context.hpp"
#include "octavo/int8.hpp"
#include "octavo/matmul.hpp"
#include "octavo/matrix.hpp"

namespace octavo {

/// `[rows, cols]` weights, with `cols` under 131,072. They are stored padded to `N`, a multiple of
/// 32, by `K`, a multiple of 128. Give either `group_scales` and `group_zeros`, or `zeros`.
struct Int4Weight {
  ConstMatrix packed;  ///< int8 `[N, K / 2]`, contiguous from a multiple of 16 bytes.
  ConstMatrix scales;  ///< `[1, N]`, in bf16, fp16 or fp32.
  ConstMatrix
      group_scales{};  ///< int8 `[K / 128, N]`, each row contiguous from a multiple of 16 bytes.
  ConstMatrix group_zeros{};  ///< Likewise: minus the zero point times the group's scale.
  ConstMatrix zeros{};        ///< Like `scales`: the zero point times the channel's scale.
  std::int64_t rows = packed.rows;
  std::int64_t cols = 2 * packed.cols;
};

/// `out[M, N] = a[M, K] * b[N, K]^T + bias`. The sums are exact, so every device gives the same
/// bits. Weights with `zeros` need `a.sums`. No workspace is needed.
void matmul(const ConstInt8Rows& a, const Int4Weight& b, const Matrix& out,
            const MatmulOptions& options = {}, const Context& context = {});

std::string explain_matmul(const ConstInt8Rows& a, const Int4Weight& b, const Matrix& out,
                           const MatmulOptions& options = {}, const Context& context = {});

std::size_t linear_workspace_bytes(const ConstMatrix& x, const Int4Weight& weight);

/// Quantises each row of `x` to INT8 with an fp32 scale, then multiplies. Workspace is as for FP8.
void linear(const ConstMatrix& x, const Int4Weight& weight, const Matrix& out,
            std::span<std::byte> workspace, const MatmulOptions& options = {},
            const Context& context = {});

}  // namespace octavo

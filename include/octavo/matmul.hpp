// The options of every matmul, and the matmul of block-scaled FP8.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "octavo/context.hpp"
#include "octavo/matrix.hpp"

namespace octavo {

/// How a layer treats its inputs. `none` multiplies them as they are. The others are a permission
/// to quantise them first, which is used where a kernel exists and is the faster.
enum class InputFormat : std::uint8_t { none, fp8, int8 };

struct MatmulOptions {
  std::optional<ConstMatrix> bias{};  ///< `[1, N]`, in bf16, fp16 or fp32.
  bool batch_invariant = false;       ///< A row's bits depend neither on M nor on other rows.
  int max_sms = 0;                    ///< The most SMs that the matmul occupies; 0 means all.
  /// A promise that no unfinished work on the stream writes the weights, which can then be read
  /// while that work ends.
  bool constant_weights = false;
  /// For `linear`. Under `batch_invariant`, whether inputs are quantised does not depend on M.
  std::optional<InputFormat> input_format{};
};

/// `out[M, N] = a[M, K] * b[N, K]^T + bias`, in bf16, fp16 or fp32.
/// The blocks of `a` and `b` must be equally wide. No workspace is needed.
void matmul(const ConstQuantized& a, const ConstQuantized& b, const Matrix& out,
            const MatmulOptions& options = {}, const Context& context = {});

/// Says how `matmul` would run with these arguments. The text is for people and may change.
std::string explain_matmul(const ConstQuantized& a, const ConstQuantized& b, const Matrix& out,
                           const MatmulOptions& options = {}, const Context& context = {});

}  // namespace octavo

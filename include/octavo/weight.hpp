// Weights in any format, and the operations that take them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "octavo/context.hpp"
#include "octavo/four_bit.hpp"
#include "octavo/int8.hpp"
#include "octavo/matmul.hpp"
#include "octavo/matrix.hpp"
#include "octavo/w4a8.hpp"

namespace octavo {

/// Nothing in this namespace is part of the interface.
namespace detail {

enum class Format : std::uint8_t;

/// `w[n, k] = value(code[n, k]) * scales[n / block.rows, k / block.cols] - zeros[n]`
struct Weights : ConstQuantized {
  Format format{};
  std::int64_t rows = 0;  ///< The codes may be packed and padded, and so have another shape.
  std::int64_t cols = 0;
  ConstMatrix zeros{};  ///< Null data where there are none.
  ConstMatrix
      group_scales{};  ///< Integers that belong to a code's value, in formats that have any.
  ConstMatrix group_zeros{};
  bool is_stack = false;
  std::int64_t experts = 1;
  std::int64_t code_stride = 0;  ///< From one expert to the next.
  std::int64_t scale_stride = 0;
  FourBitFormat four_bit{};  ///< Where the codes are records, whose scales belong to their values.
};

}  // namespace detail

/// A view of `[N, K]` weights. The operation that takes it checks it.
class Weight {
 public:
  /// FP8 codes, with an fp32 scale for each block of any size.
  static Weight fp8(const ConstQuantized& weight);
  /// The same with int8 codes, from -128 to 127.
  static Weight int8(const ConstQuantized& weight);
  static Weight qserve(const Int4Weight& weight);
  /// INT4, MXFP4 or NVFP4 weights that are `cols` wide, as `repack` left them.
  static Weight four_bit(const FourBitFormat& format, std::int64_t cols,
                         const ConstRepacked& repacked);

  /// `count` experts, of which this is the first. The strides count elements from one to the next.
  /// QServe's zeros take `scale_stride` too, and its experts' groups must follow each other.
  Weight stacked(std::int64_t count, std::int64_t code_stride, std::int64_t scale_stride) const;

  // These two are not part of the interface.
  explicit Weight(const detail::Weights& parts) : parts_(parts) {}
  const detail::Weights& parts() const { return parts_; }

 private:
  detail::Weights parts_;
};

/// Fills `out`, which has `repacked_shapes`, and returns a view of it. Nothing is lost, unless an
/// 8-bit scale is negative or NaN: that channel's results are then NaN.
Weight repack(const FourBitFormat& format, std::int64_t cols, const ConstFourBit& stored,
              const Repacked& out, const Context& context = {});

/// Gives back what one matrix was repacked from.
void unpack(const Weight& weight, const FourBit& out, const Context& context = {});

/// The scratch memory that `linear` needs: at most 32 MB, or one quantised row if that is more.
std::size_t linear_workspace_bytes(const ConstMatrix& x, const Weight& weight,
                                   const MatmulOptions& options = {});

/// `out[M, N] = x[M, K] * weight[N, K]^T + bias`. Left out, `options.input_format` is `none` for
/// `four_bit` weights, and otherwise the 8-bit type that suits the weight. The contents and
/// alignment of `workspace` do not matter.
void linear(const ConstMatrix& x, const Weight& weight, const Matrix& out,
            std::span<std::byte> workspace, const MatmulOptions& options = {},
            const Context& context = {});

/// Says how `linear` would run with these arguments. The text is for people and may change.
std::string explain_linear(const ConstMatrix& x, const Weight& weight, const Matrix& out,
                           const MatmulOptions& options = {}, const Context& context = {});

/// For FP8 weights whose blocks are as wide as those of `a`.
void matmul(const ConstQuantized& a, const Weight& b, const Matrix& out,
            const MatmulOptions& options = {}, const Context& context = {});

/// For integer weights with one scale along K, and K under 131,072. The sums are exact, so every
/// device gives the same bits.
void matmul(const ConstInt8Rows& a, const Weight& b, const Matrix& out,
            const MatmulOptions& options = {}, const Context& context = {});

}  // namespace octavo

// The compiled sm90 kernels. This table drives both the planner and the instantiations.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <numeric>

#include "plan/grouped_schedule.hpp"
#include "plan/sm90/kernel_shape.hpp"

namespace octavo::plan::sm90 {
namespace rows {

using enum Family;

/// Tensor cores read both operands from shared memory. Too few tokens to fill an MMA tile swap.
constexpr KernelShape direct(format::Operands operands, Family family, int tokens, int channels) {
  return {family, operands, tokens, channels, tokens < kMmaRows};
}

/// For FP8 in blocks of 128 x 128 or more. A tile of another width straddles blocks.
constexpr KernelShape coarse(Family family, int tokens, int channels) {
  KernelShape shape = direct({Format::fp8, DType::fp8}, family, tokens, channels);
  shape.channels_per_scale = std::gcd(channels, 128);
  return shape;
}

/// For FP8 in finer blocks: every channel has its own scale.
constexpr KernelShape fine(Family family, int tokens, int channels, int k_per_scale) {
  KernelShape shape = direct({Format::fp8, DType::fp8}, family, tokens, channels);
  shape.k_per_scale = k_per_scale;
  return shape;
}

/// The weights are decoded into registers. Many 16-bit tokens get shallow stages, or too few would
/// fit.
constexpr KernelShape decoded(format::Operands operands, Family family, int tokens,
                              int channels = 128) {
  KernelShape shape{family, operands, tokens, channels, true};
  if (operands.has_quantized_tokens()) return shape;
  shape.depth = tokens >= 128 ? 64 : 128;
  shape.k_per_scale = shape.has_records() ? shape.depth : 32;
  return shape;
}

/// For an SM with one small tile. A lone warpgroup cannot decode as fast as memory delivers, since
/// nothing fills the gaps in its work.
constexpr KernelShape sliced(KernelShape shape) {
  shape.slices = 2;
  return shape;
}

/// A kernel of its own would take about 2 microseconds to quantise one token.
constexpr KernelShape quantizing(KernelShape shape) {
  shape.quantizes = true;
  return shape;
}

// Shared memory's bandwidth limits tiles under 128 x 128. Larger ones that split K need less of it,
// but must then be summed. Widths between these fill more SMs, but lose that in narrower stores.
inline constexpr std::array kFp8 = {
    coarse(persistent, 256, 128),
    coarse(persistent, 192, 128),
    coarse(persistent, 128, 192),
    coarse(persistent, 128, 160),
    coarse(persistent, 128, 128),
    coarse(persistent, 64, 128),
    coarse(persistent, 64, 64),
    coarse(split_k, 8, 64),
    quantizing(coarse(split_k, 8, 64)),
    coarse(split_k, 16, 64),
    coarse(split_k, 32, 64),
    coarse(split_k, 48, 64),
    coarse(split_k, 64, 64),
    coarse(split_k, 64, 128),
    coarse(split_k, 128, 64),
    coarse(split_k, 128, 96),
    coarse(split_k, 128, 128),
    coarse(split_k, 128, 160),
    coarse(split_k, 128, 192),
    coarse(split_k, 192, 128),
    fine(persistent, 128, 128, 128),
    fine(persistent, 128, 128, 64),
    fine(persistent, 128, 128, 32),
    fine(split_k, 16, 64, 128),
    fine(split_k, 16, 64, 64),
    fine(split_k, 16, 64, 32),
    // With 256 tokens these would have too few stages.
    coarse(grouped, kGroupedTokens, 128),
    fine(grouped, kGroupedTokens, 128, 128),
    fine(grouped, kGroupedTokens, 128, 64),
    fine(grouped, kGroupedTokens, 128, 32),
};

constexpr auto exact(format::Operands operands) {
  return std::array{
      direct(operands, persistent, 128, 256), direct(operands, persistent, 128, 192),
      direct(operands, persistent, 128, 128), direct(operands, split_k, 16, 64),
      direct(operands, split_k, 32, 64),      direct(operands, split_k, 64, 64),
      direct(operands, split_k, 128, 64),     direct(operands, split_k, 128, 128),
  };
}

constexpr auto decoded_to_bytes(format::Operands operands) {
  return std::array{
      decoded(operands, persistent, 256),
      decoded(operands, persistent, 192),
      decoded(operands, persistent, 128),
      decoded(operands, split_k, 8),
      quantizing(decoded(operands, split_k, 8)),
      decoded(operands, split_k, 16),
      decoded(operands, split_k, 32),
      decoded(operands, split_k, 48),
      decoded(operands, split_k, 64),
      decoded(operands, split_k, 80),
      decoded(operands, split_k, 96),
      decoded(operands, split_k, 128),
      decoded(operands, split_k, 160),
  };
}

constexpr auto decoded_to_halves(format::Operands operands) {
  return std::array{
      decoded(operands, persistent, 256),
      decoded(operands, persistent, 192),
      decoded(operands, persistent, 256, 64),
      decoded(operands, split_k, 16, 64),
      decoded(operands, split_k, 32, 64),
      decoded(operands, split_k, 64, 64),
      decoded(operands, split_k, 96),
      decoded(operands, split_k, 128),
      sliced(decoded(operands, split_k, 16, 64)),
      sliced(decoded(operands, split_k, 32, 64)),
      sliced(decoded(operands, split_k, 64, 64)),
  };
}

/// Every token tile decodes the weights again, so tiles come in more heights than for bytes.
constexpr auto records_to_halves(format::Operands operands) {
  return std::array{
      decoded(operands, persistent, 256),
      decoded(operands, persistent, 192),
      decoded(operands, persistent, 256, 64),
      decoded(operands, split_k, 8, 64),
      decoded(operands, split_k, 16, 64),
      decoded(operands, split_k, 16),
      decoded(operands, split_k, 32, 64),
      decoded(operands, split_k, 48),
      decoded(operands, split_k, 64, 64),
      decoded(operands, split_k, 64),
      decoded(operands, split_k, 96),
      decoded(operands, split_k, 96, 192),
      decoded(operands, split_k, 128),
      decoded(operands, split_k, 128, 192),
      sliced(decoded(operands, split_k, 16, 64)),
  };
}

/// A few tokens are not worth quantising.
constexpr auto records_to_fp8(format::Operands operands) {
  return std::array{
      decoded(operands, persistent, 256),   decoded(operands, persistent, 192),
      decoded(operands, split_k, 64),       decoded(operands, split_k, 128),
      decoded(operands, split_k, 128, 192),
  };
}

template <std::size_t... kCounts>
constexpr auto joined(const std::array<KernelShape, kCounts>&... lists) {
  std::array<KernelShape, (kCounts + ...)> all{};
  auto* next = all.data();
  ((next = std::ranges::copy(lists, next).out), ...);
  return all;
}

}  // namespace rows

inline constexpr std::array kKernels =
    rows::joined(rows::kFp8, rows::exact({Format::int8, DType::int8}),
                 rows::decoded_to_bytes({Format::qserve, DType::int8}),
                 rows::decoded_to_halves({Format::fp8, DType::bf16}),
                 rows::decoded_to_halves({Format::fp8, DType::fp16}),
                 rows::decoded_to_halves({Format::int8, DType::bf16}),
                 rows::decoded_to_halves({Format::int8, DType::fp16}),
                 rows::records_to_halves({Format::uint4, DType::bf16}),
                 rows::records_to_halves({Format::uint4, DType::fp16}),
                 rows::records_to_halves({Format::e2m1, DType::bf16}),
                 rows::records_to_fp8({Format::uint4, DType::fp8}),
                 rows::records_to_fp8({Format::e2m1, DType::fp8}));

inline constexpr int kKernelCount = static_cast<int>(kKernels.size());

/// A grouped kernel swaps the operands of a short tile, and multiplies the first of these many
/// tokens that is enough. Any wider, and one unswapped warpgroup reads less from shared memory.
inline constexpr std::array kNarrowTokens = {8, 16, 32};

inline constexpr int kQuantizedStagesPerPass = 4;  ///< Where a lone token is quantised in blocks.

}  // namespace octavo::plan::sm90

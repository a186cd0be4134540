// The compiled sm90 kernels. This table drives both the planner and the instantiations.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>

#include "numeric/integer.hpp"

namespace octavo::plan {

inline constexpr int kBlockK = 128;   ///< Values of K in a stage: one 128-byte swizzle row.
inline constexpr int kSlabRows = 64;  ///< The height of one wgmma.
inline constexpr int kWarpRows = 16;  ///< A warp's share of a slab.
inline constexpr int kWarpSize = 32;
inline constexpr int kWarpsPerGroup = 4;
inline constexpr int kWarpgroupSize = kWarpSize * kWarpsPerGroup;

inline constexpr int kRegistersPerLane = 512;  ///< In each quarter of an SM.
inline constexpr int kProducerRegisters = 40;  ///< What a producer keeps when it trades.

enum class Family : std::uint8_t {
  persistent,  ///< Each block works through many tiles.
  split_k,     ///< A cluster shares one tile's K range.
};

enum class Format : std::uint8_t { fp8, w4a8 };

struct KernelShape {
  Family family;
  int tokens;
  int channels;
  int channels_per_scale;  ///< Neighbouring channels that must share a scale.
  int k_per_scale;         ///< Values of K summed between two scalings.
  Format format = Format::fp8;
  bool keeps_token_rows = false;  ///< A split-K tile that is not swapped.

  bool operator==(const KernelShape&) const = default;

  constexpr bool is_w4a8() const { return format == Format::w4a8; }
  constexpr bool splits() const { return family == Family::split_k; }

  /// Arithmetic limits such an FP8 tile, and not its loads.
  constexpr bool is_large() const { return !swapped() && tokens * channels > 128 * 128; }

  /// Whether channels, and not tokens, take wgmma's rows: the side that is 64 high, and the only
  /// one that can come from registers.
  constexpr bool swapped() const { return (splits() && !keeps_token_rows) || is_w4a8(); }
  constexpr int rows() const { return swapped() ? channels : tokens; }
  constexpr int cols() const { return swapped() ? tokens : channels; }

  /// Warpgroups that multiply: one for each slab, but four would leave too few registers to each.
  constexpr int consumers() const { return rows() > 3 * kSlabRows ? 2 : rows() / kSlabRows; }
  constexpr int consumer_warps() const { return consumers() * kWarpsPerGroup; }
  constexpr int slabs() const { return rows() / kSlabRows / consumers(); }  ///< For each consumer.

  /// What a consumer can have once the producers have given theirs away. The block holds only what
  /// it was launched with, in steps of 8 a warpgroup; asking for more would hang.
  constexpr int traded_registers() const {
    const int warpgroups = consumers() + 1;
    const int launched = kRegistersPerLane / warpgroups / 8 * 8 * warpgroups;
    return std::min((launched - kProducerRegisters) / consumers() / 8 * 8, 248);
  }

  /// Whether a consumer has the registers to compute one partial product while it scales another.
  constexpr bool overlaps() const {
    return slabs() == 1 && k_per_scale == kBlockK && registers_with(2) <= traded_registers();
  }

  /// With few tokens, decoding is all the work, and it takes fewer instructions for mma.sync.
  constexpr bool uses_mma_sync() const { return is_w4a8() && tokens <= 16; }

  /// For W4A8: sums, a stage of decoded weights, and addresses.
  constexpr int registers() const {
    if (is_w4a8()) return round_up(tokens / 2 + 16 + 48, 8);
    return registers_with(overlaps() ? 2 : 1);
  }

  /// An FP8 consumer thread's need: sums, partial products, column scales, and addresses.
  constexpr int registers_with(int partials) const {
    const int column_scales = swapped() || channels_per_scale == 1 ? cols() / 4 : 0;
    return round_up((slabs() + partials) * cols() / 2 + column_scales + 40, 8);
  }

  /// Where an even share of the registers is too little for a consumer, the other warps are
  /// padded to a warpgroup, which gives most of its own away.
  constexpr bool trades_registers() const {
    return registers() * (consumers() + 1) > kRegistersPerLane;
  }

  constexpr bool has_courier() const { return !splits() && !swapped(); }

  constexpr int threads() const {
    const int others = has_courier() ? 3 : 2;  // There are two producers.
    return (consumer_warps() + (trades_registers() ? kWarpsPerGroup : others)) * kWarpSize;
  }

  /// Blocks that an SM's registers hold at once.
  constexpr int max_resident() const {
    const int warps = 4 * (kRegistersPerLane / std::max(registers(), 1));
    return std::max(1, warps * kWarpSize / threads());
  }
};

/// For 128 x 128 blocks and multiples of them. A tile of another width straddles blocks.
constexpr KernelShape coarse(Family family, int tokens, int channels) {
  return {family, tokens, channels, std::gcd(channels, 128), kBlockK};
}

/// For finer blocks: every channel has its own scale.
constexpr KernelShape fine(Family family, int tokens, int channels, int k_per_scale) {
  return {family, tokens, channels, 1, k_per_scale};
}

/// For enough tokens to fill wgmma's rows, but too few tiles to fill the SMs.
constexpr KernelShape unswapped_split(int tokens, int channels) {
  KernelShape shape = coarse(Family::split_k, tokens, channels);
  shape.keeps_token_rows = true;
  return shape;
}

constexpr KernelShape w4a8_tile(Family family, int tokens) {
  return {family, tokens, 128, 1, kBlockK, Format::w4a8};
}

inline constexpr std::array kKernels = {
    coarse(Family::persistent, 256, 128),
    coarse(Family::persistent, 192, 128),
    coarse(Family::persistent, 128, 192),
    coarse(Family::persistent, 128, 176),
    coarse(Family::persistent, 128, 160),
    coarse(Family::persistent, 128, 128),
    coarse(Family::persistent, 64, 128),
    coarse(Family::persistent, 64, 96),
    coarse(Family::persistent, 64, 64),
    coarse(Family::split_k, 8, 64),
    coarse(Family::split_k, 16, 64),
    coarse(Family::split_k, 32, 64),
    coarse(Family::split_k, 48, 64),
    unswapped_split(64, 64),
    unswapped_split(64, 128),
    unswapped_split(128, 64),
    unswapped_split(128, 96),
    unswapped_split(128, 192),
    unswapped_split(192, 128),
    fine(Family::persistent, 128, 128, 128),
    fine(Family::persistent, 128, 128, 64),
    fine(Family::persistent, 128, 128, 32),
    fine(Family::split_k, 16, 64, 128),
    fine(Family::split_k, 16, 64, 64),
    fine(Family::split_k, 16, 64, 32),
    w4a8_tile(Family::persistent, 256),
    w4a8_tile(Family::persistent, 192),
    w4a8_tile(Family::persistent, 128),
    w4a8_tile(Family::split_k, 8),
    w4a8_tile(Family::split_k, 16),
    w4a8_tile(Family::split_k, 32),
    w4a8_tile(Family::split_k, 48),
    w4a8_tile(Family::split_k, 64),
    w4a8_tile(Family::split_k, 80),
    w4a8_tile(Family::split_k, 96),
    w4a8_tile(Family::split_k, 128),
    w4a8_tile(Family::split_k, 160),
    w4a8_tile(Family::split_k, 192),
};

inline constexpr int kKernelCount = static_cast<int>(kKernels.size());

/// This kernel has a twin that takes one unquantised token, and quantises it itself.
constexpr int quantizing_kernel(Format format) {
  const KernelShape shape =
      format == Format::w4a8 ? w4a8_tile(Family::split_k, 8) : coarse(Family::split_k, 8, 64);
  return static_cast<int>(std::ranges::find(kKernels, shape) - kKernels.begin());
}

inline constexpr int kQuantizedStagesPerPass = 4;  ///< In FP8.

/// The grouped kernels, by their largest tile, with the coarsest scales first.
inline constexpr int kGroupedTokens = 128;
inline constexpr std::array kGroupedKernels = {
    coarse(Family::persistent, kGroupedTokens, 128),
    fine(Family::persistent, kGroupedTokens, 128, 128),
    fine(Family::persistent, kGroupedTokens, 128, 64),
    fine(Family::persistent, kGroupedTokens, 128, 32),
};

/// For a tile of fewer tokens they swap the operands, and multiply the first of these many tokens
/// that is enough. Any wider, and one unswapped warpgroup reads less from shared memory.
inline constexpr std::array kNarrowTokens = {8, 16, 32};

}  // namespace octavo::plan

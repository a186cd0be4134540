// What an sm90 kernel is compiled for, and the warps and registers that follow from it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "format/table.hpp"
#include "numeric/integer.hpp"
#include "plan/gpu.hpp"

namespace octavo::plan::sm90 {

inline constexpr int kMmaRows = 64;   ///< The height of one wgmma: an *MMA tile*.
inline constexpr int kWarpRows = 16;  ///< A warp's share of that.
inline constexpr int kMmaBytes = 32;  ///< What one wgmma takes of each token.
inline constexpr int kWarpsPerGroup = 4;
inline constexpr int kWarpgroupSize = kWarpSize * kWarpsPerGroup;

enum class Family : std::uint8_t {
  persistent,  ///< Each block works through many tiles.
  split_k,     ///< A cluster shares one tile's K range.
  grouped,     ///< Persistent, with tiles that are chosen on the device.
};

struct KernelShape {
  Family family;
  format::Operands operands;
  int tokens;
  int channels;
  /// Whether channels, and not tokens, take wgmma's rows: the side that is 64 high, and the only
  /// one that can come from registers.
  bool swapped = false;
  int depth = kBankBytes;      ///< Values of K in a stage.
  int channels_per_scale = 1;  ///< Neighbouring channels that must share a scale.
  int k_per_scale = depth;     ///< A *step*: values of K that must share one.
  bool quantizes = false;      ///< It takes one unquantised token, and quantises it itself.
  /// Warpgroups that share one MMA tile, and each take a *slice* of every stage's depth.
  int slices = 1;

  constexpr bool splits() const { return family == Family::split_k; }
  constexpr bool decodes() const { return operands.decodes(); }
  constexpr bool has_records() const { return operands.description().has_records; }
  /// Hopper's FP8 sums keep only about 14 bits, so each step's are promoted to fp32.
  constexpr bool promotes() const { return operands.tokens == DType::fp8; }
  /// With few tokens, decoding to bytes is all the work, and mma.sync needs less of it.
  constexpr bool uses_mma_sync() const {
    return decodes() && operands.has_exact_sums() && tokens <= 16;
  }

  constexpr int token_row_bytes() const { return depth * operands.token_bytes(); }
  constexpr int weight_row_bytes() const { return operands.weight_bytes(depth); }
  constexpr int rows() const { return swapped ? channels : tokens; }
  constexpr int cols() const { return swapped ? tokens : channels; }

  /// Arithmetic limits such a tile, and not its loads.
  constexpr bool is_large() const { return tokens * channels > 128 * 128; }

  /// For each warpgroup: one, unless that makes four warpgroups, which have too few registers.
  constexpr int mma_tiles() const { return rows() > 3 * kMmaRows ? 2 : 1; }
  constexpr int slice_warps() const { return rows() / kWarpRows / mma_tiles(); }
  constexpr int consumer_warps() const { return slices * slice_warps(); }
  constexpr int consumers() const { return consumer_warps() / kWarpsPerGroup; }  ///< Warpgroups.

  /// What a loader keeps when it trades. Two consumers that both decode and promote need all that
  /// they can get, and their loaders have no scales to bring.
  constexpr int loader_registers() const {
    return decodes() && promotes() && consumers() == 2 ? 24 : 40;
  }

  /// What a consumer can have once the loaders have given theirs away. The block holds only what
  /// it was launched with, in steps of 8 a warpgroup; asking for more would hang.
  constexpr int traded_registers() const {
    const int warpgroups = consumers() + 1;
    const int launched = kRegistersPerLane / warpgroups / 8 * 8 * warpgroups;
    return std::min((launched - loader_registers()) / consumers() / 8 * 8, 248);
  }

  /// Whether a consumer has the registers to compute one partial product while it promotes
  /// another. Larger tiles have not, but they load less, and win in long runs.
  constexpr bool overlaps() const {
    return promotes() && !decodes() && mma_tiles() == 1 && k_per_scale == depth &&
           registers_with(2) <= traded_registers();
  }

  /// Weights are decoded for so many wgmmas at a time: a *part*. Each part costs a wait, which the
  /// wgmmas of a few tokens are too short to hide behind the decoding of records.
  constexpr int mmas_per_part() const {
    return has_records() && tokens <= 48 && slices == 1 ? 4 : 2;
  }

  /// Where decoded weights leave too few registers for all the partial sums, the tokens take turns.
  constexpr int passes() const { return cols() + 40 > traded_registers() ? 2 : 1; }

  /// A consumer thread's need: sums, addresses, and what its mainloop has in flight.
  constexpr int registers() const {
    if (has_records() && !splits()) return traded_registers();
    if (has_records() && promotes()) return round_up(cols() / 2 + cols() / 2 / passes() + 56, 8);
    if (promotes()) return registers_with(overlaps() ? 2 : 1);
    const int decoding = has_records() ? 4 * mmas_per_part() : 16;
    return round_up(cols() / 2 + 48 + (decodes() ? decoding : 0), 8);
  }

  /// Where an even share of the registers is too little for a consumer, the other warps are
  /// padded to a warpgroup, which gives most of its own away.
  constexpr bool trades_registers() const {
    return registers() * (consumers() + 1) > kRegistersPerLane;
  }

  /// The grouped kernel gains nothing from one.
  constexpr bool has_store_warp() const { return family == Family::persistent && !swapped; }

  constexpr int threads() const {
    // A block that splits K makes do with two other warps, so that more blocks fit on an SM.
    const int others = splits() && !trades_registers() ? 2 : kWarpsPerGroup;
    return (consumer_warps() + others) * kWarpSize;
  }

  /// Blocks that an SM's registers hold at once.
  constexpr int max_resident() const {
    constexpr int kRegistersToQuantize = 72;
    const int each = std::max(registers(), quantizes ? kRegistersToQuantize : 1);
    return std::max(1, kSchedulers * (kRegistersPerLane / each) * kWarpSize / threads());
  }

  constexpr int registers_with(int partials) const {
    const int column_scales = swapped || channels_per_scale == 1 ? cols() / 4 : 0;
    return round_up((mma_tiles() + partials) * cols() / 2 + column_scales + 40, 8);
  }
};

}  // namespace octavo::plan::sm90

// What a compiled sm80 kernel is, and the sizes that follow from that.
#pragma once

#include <algorithm>
#include <cstdint>

#include "format/table.hpp"
#include "numeric/integer.hpp"
#include "plan/gpu.hpp"

namespace octavo::plan::sm80 {

inline constexpr int kMmaChannels = 16;
inline constexpr int kMmaTokens = 8;  ///< Those of a *fragment*, which is one mma.sync's result.
inline constexpr int kWarpChannels = 2 * kMmaChannels;
inline constexpr int kTokenRowBytes = kBankBytes;          ///< What a segment holds of each token.
inline constexpr int kWarpScaleBytes = 4 * kWarpChannels;  ///< A float for each channel.
inline constexpr int kAnyWidth = 0;

/// Each has a file of its name in `cuda/sm80/mainloop`.
enum class Mainloop : std::uint8_t {
  widening,
  interleaved,
  integer,
  weight_only,
  promoting,
  records
};

/// What the float scales multiply. `weights` leaves a channel's only scale to the epilogue.
enum class Scaling : std::uint8_t { partial_sums, running_sums, weights, epilogue };

enum class Work : std::uint8_t { dense, grouped, either };

/// A block's warps form *slices*, which share out K. Each warp of a slice multiplies all of the
/// tile's tokens by its own `kWarpChannels` channels.
struct Kernel {
  format::Operands operands;
  Mainloop mainloop;
  Scaling scaling;
  Work work;
  int tokens;
  int channels;             ///< With `kAnyWidth`, each launch chooses.
  int warps_per_scheduler;  ///< What the registers must leave room for.

  // For the mainloops that widen FP8:
  /// The fragments that are multiplied together, as each mma.sync of one waits for the one before.
  /// If all are, weights are widened as they are needed, and their registers hold partial sums.
  int abreast = 1;
  int scale_steps = 1;         ///< How often a stage's partial sums end.
  int channels_per_scale = 1;  ///< Neighbouring channels that must share a scale.

  /// A stage is so many *segments* deep, each of `kTokenRowBytes`. Only promoting and records take
  /// more than one.
  int segments = 1;

  constexpr int row_bytes() const { return segments * kTokenRowBytes; }
  constexpr int depth() const { return row_bytes() / operands.token_bytes(); }  ///< Along K.
  constexpr int fragments() const { return tokens / kMmaTokens; }
  constexpr int resident_warps() const { return kSchedulers * warps_per_scheduler; }
  constexpr int registers() const {
    return std::min(kRegistersPerLane / warps_per_scheduler / 8 * 8, 255);
  }

  /// The most fragments of tokens that one warp loads for its slice, one at each *turn*.
  constexpr int turns(int slice_warps) const { return ceil_div(fragments(), slice_warps); }
  /// Every turn that is compiled costs instructions, whether a launch needs it or not.
  constexpr int least_slice_warps() const {
    constexpr int kMostTurns = 4;
    return channels == kAnyWidth ? ceil_div(fragments(), kMostTurns) : channels / kWarpChannels;
  }

  constexpr bool widens_tokens() const {
    return mainloop == Mainloop::widening || mainloop == Mainloop::interleaved;
  }
  constexpr bool scales_sums() const {
    return scaling == Scaling::partial_sums || scaling == Scaling::running_sums;
  }

  /// Whether a slice waits only for its own warps, and not for the whole block.
  constexpr bool has_slice_barriers() const {
    if (mainloop == Mainloop::promoting) return true;
    return widens_tokens() && (tokens >= 64 || channels == kWarpChannels);
  }

  /// Widening a tall tile's stage outlasts a trip to memory, and a ring of one stage takes no
  /// upkeep. A grouped tile is seldom full. Promoting one takes about as long as a trip.
  constexpr int most_in_flight() const {
    if (mainloop == Mainloop::promoting) return 2;
    return widens_tokens() && work == Work::dense && tokens >= 64 ? 1 : 4;
  }

  /// Widened tokens move to their slice's *operand buffer*, which frees the stage at once. Other
  /// tokens are read where they land, so their stage cannot be filled meanwhile.
  constexpr int idle_stages() const { return widens_tokens() ? 0 : 1; }
  constexpr int buffer_bytes() const {
    return widens_tokens() ? token_code_bytes() + token_bytes() : 0;
  }

  /// A stage has a part for each slice, with the tokens' codes and then their scales,
  constexpr int token_code_bytes() const { return tokens * row_bytes(); }
  constexpr int token_bytes() const {
    return token_code_bytes() + (scales_sums() && operands.has_quantized_tokens()
                                     ? round_up(4 * scale_steps * tokens, kBankBytes)
                                     : 0);
  }

  /// and a part for each warp, with its weights' codes, any integer scales, and then so many bytes
  /// of other scales. In records those lie between the codes.
  constexpr int weight_code_bytes() const { return operands.weight_bytes(kWarpChannels * depth()); }
  constexpr int weight_bytes(int scale_bytes) const {
    return weight_code_bytes() +
           round_up(kWarpChannels * operands.description().group_bytes + scale_bytes, kBankBytes);
  }

  /// The interleaved mainloop has two operand buffers, one stage of tokens and two of weights.
  constexpr int interleaved_bytes() const {
    if (mainloop != Mainloop::interleaved) return 0;
    return 2 * buffer_bytes() + token_code_bytes() + 2 * channels * depth();
  }
};

}  // namespace octavo::plan::sm80

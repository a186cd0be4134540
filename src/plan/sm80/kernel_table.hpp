// The compiled sm80 kernels, and how a launch divides its warps and its shared memory.
#pragma once

#include <algorithm>
#include <array>

#include "format/qserve.hpp"
#include "format/table.hpp"
#include "numeric/integer.hpp"
#include "plan/gpu.hpp"

namespace octavo::plan::sm80 {

inline constexpr int kBlockK = 128;  ///< Values of K in a stage.
inline constexpr int kWarpChannels = qserve::kPackSide;
inline constexpr int kMmaTokens = 8;  ///< Those of a *fragment*, which is one mma.sync's result.

/// Each warp of a *slice* multiplies all of the tile's tokens by its own `kWarpChannels` channels.
struct Kernel {
  Format format;
  int tokens;
  int channels;
  int warps_per_scheduler;  ///< What the registers must leave room for.
  /// FP8 fragments that are multiplied together, as each mma.sync of one waits for the one before.
  /// If all are, weights are widened as they are needed, and their registers hold partial sums.
  int abreast = 1;
  int k_per_scale = kBlockK;
  bool grouped = false;
  int channels_per_scale = 1;  ///< Neighbouring channels that must share a scale.
  bool rescales = false;       ///< On sm80 and sm86, it first tries to do without partial sums.

  constexpr int slice_warps() const { return channels / kWarpChannels; }
  /// The most fragments of tokens that one warp loads for its slice.
  constexpr int turns() const { return ceil_div(tokens / kMmaTokens, slice_warps()); }
  constexpr int resident_warps() const { return kSchedulers * warps_per_scheduler; }
  constexpr int most_slices() const { return resident_warps() / slice_warps(); }
  constexpr int registers() const {
    return std::min(kRegistersPerLane / warps_per_scheduler / 8 * 8, 255);
  }
  constexpr bool is_w4a8() const { return format == Format::qserve; }
  constexpr int scale_steps() const { return kBlockK / k_per_scale; }

  /// A wide FP8 tile's round outlasts a trip to memory, and a ring of one stage takes no upkeep.
  /// A grouped tile is seldom full.
  constexpr int most_in_flight() const { return !is_w4a8() && !grouped && tokens >= 64 ? 1 : 4; }

  /// FP8 tokens are widened once for a whole slice, into its panel. The stage is then free at once.
  /// W4A8 tokens are read where they land, so their stage is not being filled meanwhile.
  constexpr int idle_stages() const { return is_w4a8() ? 1 : 0; }
  constexpr int panel_bytes() const { return is_w4a8() ? 0 : token_code_bytes() + token_bytes(); }

  /// A stage has a part for each slice, with the tokens' codes and then their scales,
  constexpr int token_code_bytes() const { return tokens * kBlockK; }
  constexpr int token_bytes() const {
    return token_code_bytes() + (is_w4a8() ? 0 : round_up(4 * scale_steps() * tokens, kBankBytes));
  }

  /// and a part for each warp, with its weights' codes and then their scales.
  constexpr int weight_code_bytes() const { return kWarpChannels * kBlockK / (is_w4a8() ? 2 : 1); }
  constexpr int weight_bytes() const { return weight_code_bytes() + scale_steps() * kBankBytes; }

  /// To rescale takes two panels, one stage of tokens and two of weights.
  constexpr int rescaling_bytes() const {
    return rescales ? 2 * panel_bytes() + token_code_bytes() + 2 * channels * kBlockK : 0;
  }

  /// In words. The padding puts a fragment's four pairs of tokens in different banks.
  constexpr int sums_pitch() const { return channels + 4; }
};

constexpr Kernel fp8_tile(int tokens, int channels, int warps, int abreast,
                          int k_per_scale = kBlockK) {
  return {Format::fp8, tokens, channels, warps, abreast, k_per_scale};
}

/// For weights whose blocks hold a warp's channels. That saves a multiplication for most sums.
constexpr Kernel coarse_tile(int tokens, int channels, int warps, int abreast) {
  return {Format::fp8, tokens, channels, warps, abreast, kBlockK, false, kWarpChannels};
}

constexpr Kernel rescaling_tile(int tokens, int channels) {
  Kernel kernel = coarse_tile(tokens, channels, 2, 2);
  kernel.rescales = true;
  return kernel;
}

constexpr Kernel grouped_tile(int tokens, int channels, int warps, int k_per_scale = kBlockK) {
  return {Format::fp8, tokens, channels, warps, 2, k_per_scale, true};
}

constexpr Kernel w4a8_tile(int tokens, int channels, int warps) {
  return {Format::qserve, tokens, channels, warps};
}

inline constexpr std::array kKernels = {
    fp8_tile(8, 32, 4, 1),        fp8_tile(8, 64, 4, 1),      fp8_tile(16, 32, 4, 2),
    fp8_tile(16, 64, 4, 2),       fp8_tile(32, 32, 2, 4),     fp8_tile(32, 64, 3, 2),
    fp8_tile(64, 64, 2, 8),       fp8_tile(128, 128, 2, 2),   coarse_tile(64, 64, 2, 8),
    coarse_tile(64, 128, 2, 8),   coarse_tile(64, 192, 3, 1), coarse_tile(96, 128, 2, 4),
    coarse_tile(128, 128, 2, 2),  rescaling_tile(128, 256),   fp8_tile(16, 64, 3, 2, 32),
    fp8_tile(64, 128, 2, 2, 32),  grouped_tile(16, 64, 3),    grouped_tile(64, 128, 2),
    grouped_tile(32, 128, 2, 32), w4a8_tile(8, 32, 4),        w4a8_tile(8, 128, 4),
    w4a8_tile(16, 32, 4),         w4a8_tile(16, 128, 4),      w4a8_tile(32, 32, 4),
    w4a8_tile(64, 64, 3),         w4a8_tile(128, 128, 2),
};

inline constexpr int kKernelCount = static_cast<int>(kKernels.size());

/// What the kernel is told of a `Choice`.
struct Layout {
  int split;
  int in_flight;  ///< Stages.
  int lead;       ///< Blocks of K that are loaded before the first is multiplied.
  int ring_offset;
  int ring_bytes;
  int stage_bytes;
};

/// The free choices in a launch. The block's warps form `split` slices, and each slice
/// takes every `split`th block of K.
struct Choice {
  int kernel = 0;  ///< An index into `kKernels`.
  int split = 1;
  int stages = 0;

  const Kernel& shape() const { return kKernels.at(kernel); }
  int warps() const { return shape().slice_warps() * split; }

  /// The slices' panels come first, and then the ring.
  Layout layout() const {
    const Kernel& kernel = shape();
    const int in_flight = stages - kernel.idle_stages();
    const int stage_bytes = split * kernel.token_bytes() + warps() * kernel.weight_bytes();
    return {.split = split,
            .in_flight = in_flight,
            .lead = in_flight * split,
            .ring_offset = split * kernel.panel_bytes(),
            .ring_bytes = stages * stage_bytes,
            .stage_bytes = stage_bytes};
  }

  /// At the end, the slices' sums take the place of all else.
  int shared_bytes() const {
    const Layout parts = layout();
    return std::max({parts.ring_offset + parts.ring_bytes, shape().rescaling_bytes(),
                     4 * split * shape().tokens * shape().sums_pitch()});
  }
};

/// Channels that would leave most of a wave of large tiles empty get a launch of their own.
struct Tail {
  int channels = 0;  ///< The last ones. With 0 there is no such launch.
  Choice choice{};
  int blocks = 0;
};

}  // namespace octavo::plan::sm80

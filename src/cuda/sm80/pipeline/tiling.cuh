// A kernel's row of the table, as constants that device code can use.
//
// Channels take mma.sync's 16-row side and tokens its 8-column side. A warp keeps its channels'
// weights in registers while the tokens pass.
#pragma once

#include "cuda/sm80/params.hpp"

namespace octavo::gpu::sm80 {

using plan::kWarpSize;
using plan::sm80::kMmaChannels;
using plan::sm80::kMmaTokens;
using plan::sm80::kTokenRowBytes;
using plan::sm80::kWarpChannels;
using plan::sm80::Layout;
using plan::sm80::Mainloop;
using plan::sm80::Scaling;
using plan::sm80::Work;

inline constexpr int kHalves = kWarpChannels / kMmaChannels;
inline constexpr int kMmaBytes = 32;  ///< What one mma.sync takes of each token.
inline constexpr int kMmaSteps = kTokenRowBytes / kMmaBytes;  ///< Along K, in a segment.

template <int kIndex>
struct Tiling {
  static constexpr plan::sm80::Kernel kKernel = plan::sm80::kKernels[kIndex];
  static constexpr Format kFormat = kKernel.operands.weights;
  static constexpr DType kTokenType = kKernel.operands.tokens;
  static constexpr Mainloop kMainloop = kKernel.mainloop;
  static constexpr Scaling kScaling = kKernel.scaling;
  static constexpr Work kWork = kKernel.work;
  static constexpr int kTokens = kKernel.tokens;
  static constexpr int kFragments = kKernel.fragments();
  static constexpr int kDepth = kKernel.depth();
  static constexpr int kSegments = kKernel.segments;
  static constexpr int kRegisters = kKernel.registers();
  static constexpr int kResidentWarps = kKernel.resident_warps();
  static constexpr int kAbreast = kKernel.abreast;
  static constexpr bool kScalesSums = kKernel.scales_sums();
  static constexpr int kScaleSteps = kKernel.scale_steps;
  static constexpr int kChannelsPerScale = kKernel.channels_per_scale;
  static constexpr int kMostInFlight = kKernel.most_in_flight();
  static constexpr int kIdleStages = kKernel.idle_stages();
  static constexpr int kBufferBytes = kKernel.buffer_bytes();
  static constexpr int kTokenCodeBytes = kKernel.token_code_bytes();
  static constexpr int kTokenBytes = kKernel.token_bytes();
  static constexpr int kWeightCodeBytes = kKernel.weight_code_bytes();

  static constexpr bool kHasFixedWidth = kKernel.channels != plan::sm80::kAnyWidth;

  /// These three are the least that a launch may choose, unless the width is fixed.
  static constexpr int kSliceWarps = kKernel.least_slice_warps();
  static constexpr int kStageScales = kScalesSums ? kScaleSteps : 0;
  static constexpr int kWeightBytes =
      kKernel.weight_bytes(kStageScales * plan::sm80::kWarpScaleBytes);
  static constexpr int kTurns = kKernel.turns(kSliceWarps);

  __device__ static int slice_warps(const Layout& layout) {
    return kHasFixedWidth ? kSliceWarps : layout.slice_warps.value();
  }
  __device__ static int weight_bytes(const Layout& layout) {
    return kHasFixedWidth ? kWeightBytes : layout.weight_bytes;
  }
};

/// A thread's accumulators. Value `i` of a half is that of `ThreadCoords::row() + 8 * (i / 2)` and
/// token `ThreadCoords::col() + i % 2`.
template <class T, class Sum>
using Sums = Sum[T::kFragments][kHalves][4];

}  // namespace octavo::gpu::sm80

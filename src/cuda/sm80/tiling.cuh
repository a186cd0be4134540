// A kernel's constants, and a thread's place in its block.
//
// Channels take mma.sync's 16-row side and tokens its 8-column side. A warp keeps its channels'
// weights in registers while the tokens pass.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/element.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/sm80/params.hpp"
#include "cuda/warp.cuh"

namespace octavo::gpu::sm80 {

using plan::kWarpSize;
using plan::sm80::kBlockK;
using plan::sm80::kMmaTokens;
using plan::sm80::kWarpChannels;

inline constexpr int kMmaChannels = 16;
inline constexpr int kMmaK = 32;
inline constexpr int kHalves = kWarpChannels / kMmaChannels;
inline constexpr int kDepths = kBlockK / kMmaK;  ///< Steps of `kMmaK` in a stage.

template <int kIndex>
struct Tiling {
  static constexpr plan::sm80::Kernel kKernel = plan::sm80::kKernels[kIndex];
  static constexpr int kTokens = kKernel.tokens;
  static constexpr int kSliceWarps = kKernel.slice_warps();
  static constexpr int kMostSlices = kKernel.most_slices();
  static constexpr int kSumsPitch = kKernel.sums_pitch();
  static constexpr int kFragments = kTokens / kMmaTokens;
  static constexpr int kTurns = kKernel.turns();
  static constexpr int kRegisters = kKernel.registers();
  static constexpr int kScaleSteps = kKernel.scale_steps();
  static constexpr int kChannelsPerScale = kKernel.channels_per_scale;
  static constexpr int kAbreast = kKernel.abreast;
  static constexpr bool kRescales = kKernel.rescales;
  static constexpr bool kGrouped = kKernel.grouped;
  static constexpr int kMostInFlight = kKernel.most_in_flight();
  static constexpr int kIdleStages = kKernel.idle_stages();
  static constexpr int kPanelBytes = kKernel.panel_bytes();
  static constexpr int kTokenCodeBytes = kKernel.token_code_bytes();
  static constexpr int kTokenBytes = kKernel.token_bytes();
  static constexpr int kWeightCodeBytes = kKernel.weight_code_bytes();
  static constexpr int kWeightBytes = kKernel.weight_bytes();
};

/// Calls `visit` with the tiling of `kernel`. Only those of this kind are instantiated.
template <Format kFormat, bool kGrouped, int kIndex = 0>
void with_tiling(int kernel, auto visit) {
  if constexpr (kIndex < plan::sm80::kKernelCount) {
    using T = Tiling<kIndex>;
    if constexpr (T::kKernel.format == kFormat && T::kGrouped == kGrouped) {
      if (kernel == kIndex) visit(T{});
    }
    with_tiling<kFormat, kGrouped, kIndex + 1>(kernel, visit);
  }
}

template <class T>
__device__ __forceinline__ T* shared_memory() {
  extern __shared__ __align__(plan::kBankBytes) std::byte memory[];
  return reinterpret_cast<T*>(memory);
}

struct Seat {
  __device__ explicit Seat(unsigned slice_warps) {
    lane = static_cast<int>(kept(threadIdx.x) % kWarpSize);
    // These shuffles also show the compiler that the whole warp agrees.
    shared = __shfl_sync(kAllLanes, ptx::shared_address(shared_memory<std::byte>()) + lane, 0);
    warp = __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpSize), 0);
    slice = static_cast<int>(warp / slice_warps);
    column = static_cast<int>(warp % slice_warps);
  }

  int lane;
  std::uint32_t shared;
  int warp;
  int slice;
  int column;  ///< Which of its slice's warps this is.

  /// Value `i` of a fragment is row `row() + 8 * (i / 2)` and token `col() + i % 2`.
  __device__ int row() const { return lane / 4; }
  __device__ int col() const { return lane % 4 * 2; }

  __device__ int first_channel(const plan::Tile& tile) const {
    return tile.first_channel + column * kWarpChannels;
  }

  /// The fragment of tokens that this warp loads for its slice, at this turn.
  template <class T>
  __device__ int own_fragment(int turn) const {
    return column + turn * T::kSliceWarps;
  }

  /// A lane sees to the scales of one of the tokens that its warp loads.
  template <class T>
  __device__ int own_token() const {
    return own_fragment<T>(lane / kMmaTokens) * kMmaTokens + lane % kMmaTokens;
  }
};

template <class T>
__device__ __forceinline__ T& shared_at(std::uint32_t address) {
  return *ptx::shared_pointer<T>(address);
}

template <class T, class Sum>
using Sums = Sum[T::kFragments][kHalves][4];

}  // namespace octavo::gpu::sm80

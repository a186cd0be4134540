// What the host hands to the sm90 kernels.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <type_traits>

#include "cuda/launchers.hpp"
#include "cuda/operands.hpp"
#include "cuda/runtime/launch.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "numeric/integer.hpp"
#include "plan/sm90/launch.hpp"

namespace octavo::gpu::sm90 {

// The planner's terms are the kernels' own.
using namespace plan::sm90;  // NOLINT(google-build-using-namespace)
using plan::kBankBytes;
using plan::kWarpSize;

/// How TMA sees an operand: in lines, of which each copy takes `cols` elements.
struct Lines {
  int rows;  ///< Tokens or channels in a line.
  int cols;
  int row_bytes;  ///< What a copy brings of each token or channel.
  int copies;     ///< In a stage. A swizzled row holds at most 128 bytes.
};

constexpr Lines token_lines(const KernelShape& shape) {
  return {1, kBankBytes / shape.operands.token_bytes(), kBankBytes,
          shape.token_row_bytes() / kBankBytes};
}

/// Packed weights keep several channels together.
constexpr Lines weight_lines(const KernelShape& shape) {
  const int rows = shape.operands.description().pack_rows;
  const int bytes = shape.weight_row_bytes();
  return {rows, rows == 1 ? bytes : rows * bytes / kPackedElementBytes, bytes, 1};
}

struct Operand {
  CUtensorMap whole;  ///< Its box is a tile's rows, or half of them for multicast.
  /// Its box is just the rows that the last tile has: TMA is slow to fill rows that do not exist.
  /// The stage keeps stale codes in their place, which reach only results that are never stored.
  CUtensorMap last;
  /// The host works out the edge. ptxas 13.0 fuses a clamp and a comparison with its bound into
  /// one instruction, and kernels that chose a map that way crashed.
  int whole_below;
  int last_start;
  int last_rows;
  bool multicast;   ///< Each block of a pair loads half of a whole tile for both.
  int group_bytes;  ///< What a record adds to a line.
};

struct Ring {
  SharedLayout layout;
  int sharers;  ///< 2 if either operand is multicast, and otherwise 1.
  /// Whether scales change along K. If not, the slots hold ones, and no stage waits for them.
  bool streams_scales;
};

/// What the slots are filled from.
struct StreamedScales : Scales {
  ConstMatrix group_scales;  ///< The integers that belong to the codes, in formats that have any.
  ConstMatrix group_zeros;
  /// In a kernel that decodes, this power of two of channels share a place in a slot.
  int log_channels_per_scale;
  bool has_channel_chunks;  ///< Four neighbouring channels' scales can come in one copy.
  bool has_token_box;
  CUtensorMap token_box;  ///< A slot's token scales.
};

/// A column of floats, of any type, with one for each run of tokens or of channels.
struct Factor {
  const void* data;     ///< Null if there are none.
  std::int64_t stride;  ///< In bytes, as is the next.
  std::int64_t expert_stride;
  Divisor run;
  int last;  ///< The last token or channel.
  DType dtype;
  float absent;  ///< What stands in for a missing one.
};

/// `result = sum * (channel scale * token scale) + (bias - zero * row sum)`
struct Factors {
  enum Kind : std::uint8_t { channel_scale, bias, token_scale, zero, row_sum, kinds };

  Factor of[kinds];  // NOLINT(modernize-avoid-c-arrays): device code indexes it.
  bool any;
};

struct Output : Destination {
  bool aligned_octets;  ///< It is 16-bit with no addend, and eight channels can be stored at once.
  bool outgrows_l2;
  CUtensorMap boxes;  ///< Set if `aligned_octets`, for kernels that store by TMA.
};

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): tensor maps must be aligned.
struct Params {
  Ring ring;
  Factors factors;
  Operand weights;
  records::Layout records;
  StreamedScales scales;
  Output output;
};

struct DenseParams : Params {
  Operand tokens;
  ConstMatrix lone_token;  ///< What a kernel that quantises reads in place of `tokens`.
  plan::PersistentSchedule persistent;
  plan::SplitKSchedule split_k;
  /// How far along K the first tile's weights are drawn while the preceding kernel ends: into the
  /// ring if they are constant, and then into L2.
  int preload_blocks;
  int prefetch_blocks;
  bool weights_read_once;
  int pause_ns;  ///< Between the store warp's stores. With 0 it has no work.
};

/// A box's height is fixed in its map, so there is a map for each of several heights.
inline constexpr int kTokenBoxCount = 8;
OCTAVO_HOST_DEVICE constexpr int token_box_rows(int index) {
  constexpr int kRows[kTokenBoxCount] = {1, 2, 4, 8, 16, 32, 48, 64};
  return kRows[index];
}

struct GroupedParams : Params {
  CUtensorMap token_boxes[kTokenBoxCount];
  plan::GroupedSchedule schedule;
  void* counters;
  float* split_sums;
};

/// A file in instances/ defines these for its operands. `kernel` indexes `kKernels`.
template <Format kWeights, DType kTokens>
void launch_kernel(int kernel, const DenseParams& params, const LaunchShape& shape,
                   const Queue& queue);
template <Format kWeights, DType kTokens>
void launch_kernel(int kernel, const GroupedParams& params, const LaunchShape& shape,
                   const Queue& queue);

/// Calls `visit` with `kernel` as a constant.
template <int kIndex = 0>
void with_kernel(int kernel, const auto& visit) {
  if (kernel == kIndex) return visit(std::integral_constant<int, kIndex>{});
  if constexpr (kIndex + 1 < kKernelCount) with_kernel<kIndex + 1>(kernel, visit);
}

}  // namespace octavo::gpu::sm90

// What the host hands to the tiled MoE kernel, and to the launch that routes for it.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/moe/launchers.hpp"
#include "cuda/runtime/launch.hpp"
#include "format/records.hpp"
#include "numeric/integer.hpp"
#include "plan/moe/tiled.hpp"

namespace octavo::gpu::tiled {

// The planner's terms are the kernel's own.
using namespace plan::tiled;  // NOLINT(google-build-using-namespace)
using plan::kBankBytes;
using plan::kWarpSize;
using plan::sm90::kMmaBytes;
using plan::sm90::kMmaRows;
using plan::sm90::kWarpRows;
using plan::sm90::kWarpsPerGroup;

// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): tensor maps must be aligned.
struct Product {
  CUtensorMap weights;  ///< Its box is half a tile, and one stage deep.
  records::Layout records;
  int channels;
  int stages;
  int tile_step;  ///< Channels from one tile to the next.
  int half_step;  ///< And from a tile's first half to its second.

  ConstMatrix scales;
  std::int64_t scale_stride;
  Divisor block_rows;
  Divisor stages_per_scale;
  bool streams_scales;  ///< Those of the weights. If not, the epilogue applies them.
  ConstMatrix bias;

  ConstQuantized tokens;
  Divisor stages_per_token_scale;

  /// The weights' row for one of a tile's.
  OCTAVO_HOST_DEVICE int channel(int tile, unsigned row) const {
    return tile * tile_step +
           static_cast<int>(row / kHalfChannels * half_step + row % kHalfChannels);
  }

  /// Rows past the edge borrow the last channel's factors.
  OCTAVO_HOST_DEVICE int nearest_channel(int tile, unsigned row) const {
    const int own = channel(tile, row);
    return own < channels ? own : channels - 1;
  }
};

struct Params {
  Product products[2];  // NOLINT(modernize-avoid-c-arrays): device code indexes it.
  CUtensorMap hidden;   ///< Its box is one panel of `kTokenStep` rows.
  StageLayout stage;
  int stages;
  JobCounts jobs;
  Combining combining;
  Divisor tokens;
  Divisor rows;
  Workspace workspace;
  Choices choices;
  GateFunction gate;
  ResultRows out;

  OCTAVO_HOST_DEVICE const Product& product_of(const Job& job) const {
    return products[job.kind == Job::Kind::down ? 1 : 0];
  }
};

inline constexpr int kRouteThreads = 1024;

struct RouteParams {
  Choices choices;
  Divisor top_k;
  int group_rows;
  int counters;
  bool follows_quantizer;
  Workspace workspace;
  int block_tokens = kRouteThreads / top_k.value();
};

void route(const RouteParams& params, const Queue& queue);

/// A file in instances/ defines this for each row of `kKernels`.
template <int kKernel>
void launch_kernel(const Params& params, const LaunchShape& shape, const Queue& queue);

}  // namespace octavo::gpu::tiled

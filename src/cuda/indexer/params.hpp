// What the scoring kernels are launched with.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "cuda/runtime/launch.hpp"
#include "plan/indexer/steps.hpp"

namespace octavo::gpu::scoring {

using namespace indexer;

inline constexpr int kTileKeys = 64;
inline constexpr int kFewHeads = 32;  ///< Heads are padded with zeros to this or to `kMostHeads`.

/// A *group* is some neighbouring tokens of one request, which are scored together.
struct Params {
  ScoreStep step;
  int group_rows;
  Divisor groups_per_request;
  std::int64_t column_bytes = step.out.col_stride * size_of(step.out.dtype);
  std::uint64_t block_fraction = ~std::uint64_t{0} / step.sm_count;  ///< Of 2^64, rounded down.

  OCTAVO_HOST_DEVICE int groups() const {
    return step.ranges.requests() * groups_per_request.value();
  }
};

inline constexpr int kFewestColumns = 64;  ///< Of a wgmma. A group has a column for each head.
inline constexpr int kMostColumns = 256;

/// From this many rows on, a group's columns are two heads of each, then their next two, and so on.
inline constexpr int kWovenRows = 4;

OCTAVO_HOST_DEVICE constexpr bool is_woven(int group_rows) { return group_rows >= kWovenRows; }

struct Sm90Params : Params {
  bool splits_relu;  ///< Into |s| / 2 and s / 2, which is faster for many rows.
  int box_keys;      ///< A tile, or half of one if a page may end there.
  CUtensorMap queries;
  CUtensorMap codes;
  CUtensorMap scales;
};

void launch_sm80(const Params& params, int heads, const DeviceScope& device, void* stream);
void launch_sm90(const Sm90Params& params, int heads, const DeviceScope& device, void* stream);

}  // namespace octavo::gpu::scoring

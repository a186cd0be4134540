// A block's part of the scoring.
//
// All groups' tiles of keys stand in one line, which is cut into equal parts. Each block works out
// where its own begins from the ranges, so no launch has to prepare a schedule.
#pragma once

#include <cstdint>

#include "cuda/indexer/block_scan.cuh"
#include "cuda/indexer/params.hpp"

namespace octavo::gpu::scoring {

/// One of a group's rows. Those beyond the request's last token repeat it, and have no keys.
struct Row {
  int request;
  int index;
  Range range;

  __device__ Row(const Params& params, int group, int member)
      : request(params.groups_per_request.quotient(group)) {
    const Ranges& ranges = params.step.ranges;
    const int token = params.groups_per_request.remainder(group) * params.group_rows + member;
    const int nearest = min(token, ranges.tokens() - 1);
    index = request * ranges.tokens() + nearest;
    range = ranges.of(request, nearest);
    if (token != nearest) range.length = 0;
  }
};

/// Some of one group's tiles. Tile `t` starts at key `t * kTileKeys`.
struct Job {
  int group;
  int first_tile;
  int tiles;
  int end;  ///< No row of the group has this key or a later one.
};

/// Every warp has its own copy, and walks through the same jobs.
template <int kThreads, int kMostRows>
class Share {
 public:
  struct Shared {
    BlockScan<std::int64_t, kThreads> scan;
    int first_group;
    int skipped_tiles;
  };

  /// The whole block calls this.
  __device__ Share(const Params& params, Shared& shared) : params_(params) {
    const int per_thread = ceil_div(params.groups(), kThreads);
    const int first = static_cast<int>(threadIdx.x) * per_thread;
    const int end = first + min(params.groups() - first, per_thread);
    std::int64_t own = 0;
#pragma unroll 1
    for (int group = first; group < end; ++group) own += whole(group).tiles;
    const auto [before, total] = shared.scan.of(own);

    const std::int64_t quota = ceil_div(total, gridDim.x);
    const std::int64_t start = quota * blockIdx.x;
    left_ = total - start < quota ? total - start : quota;
    if (std::int64_t skipped = start - before; skipped >= 0 && skipped < own) {
      int group = first;
#pragma unroll 1
      for (; group + 1 < end && skipped >= whole(group).tiles; ++group) {
        skipped -= whole(group).tiles;
      }
      shared.first_group = group;
      shared.skipped_tiles = static_cast<int>(skipped);
    }
    __syncthreads();
    if (left_ <= 0) return;
    group_ = shared.first_group;
    skipped_ = shared.skipped_tiles;
  }

  /// A whole warp calls this. Each lane looks at a group, so that empty ones pass quickly.
  __device__ bool next(Job& job) {
    for (; left_ > 0 && group_ < params_.groups(); group_ += WarpLanes::kCount) {
      const Job own = whole(group_ + min(WarpLanes::index(), params_.groups() - 1 - group_));
      const unsigned busy = WarpLanes::ballot(own.tiles > 0);
      if (busy == 0) continue;
      const int lane = __ffs(static_cast<int>(busy)) - 1;
      job = {group_ + lane, WarpLanes::from(lane, own.first_tile) + skipped_,
             clamp_index(left_, WarpLanes::from(lane, own.tiles) - skipped_),
             WarpLanes::from(lane, own.end)};
      group_ = job.group + 1;
      skipped_ = 0;
      left_ -= job.tiles;
      return true;
    }
    return false;
  }

 private:
  /// From the first key that any of the group's rows has, to the last.
  __device__ Job whole(int group) const {
    int start = kMostKeys;
    int end = 0;
#pragma unroll
    for (int member = 0; member < kMostRows; ++member) {
      const Range range = Row(params_, group, min(member, params_.group_rows - 1)).range;
      if (range.length > 0) {
        start = min(start, range.start);
        end = max(end, range.end());
      }
    }
    const int first_tile = start / kTileKeys;
    return {group, first_tile, max(ceil_div(end, kTileKeys) - first_tile, 0), end};
  }

  const Params& params_;
  int group_ = 0;
  int skipped_ = 0;
  std::int64_t left_;
};

}  // namespace octavo::gpu::scoring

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
struct alignas(16) Job {
  int group;
  int first_tile;
  int tiles;
  int end;  ///< No row of the group has this key or a later one.
};

/// Each warp that wants the block's jobs walks through them with a copy of its own.
template <int kThreads, int kMostRows>
class Share {
 public:
  struct Shared {
    BlockScan<std::int64_t, kThreads> scan;
    Job first_job;
  };

  /// The whole block calls this. Nothing can be loaded until it returns, so it avoids repeating
  /// work.
  __device__ Share(const Params& params, Shared& shared) : params_(params) {
    const int per_thread = ceil_div(params.groups(), kThreads);
    const int first = static_cast<int>(threadIdx.x) * per_thread;
    const int count = min(params.groups() - first, per_thread);
    std::int64_t own = 0;
    Job job{};
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      job = whole(first + i);
      own += job.tiles;
    }
    const auto [before, total] = shared.scan.of(own);

    const auto quota = static_cast<std::int64_t>(__umul64hi(total, params.block_fraction)) + 1;
    const std::int64_t start = quota * blockIdx.x;
    left_ = total - start < quota ? total - start : quota;
    if (start >= before && start < before + own) {
      std::int64_t job_start = before + own - job.tiles;
#pragma unroll 1
      for (; job_start > start && job.group > first; job_start -= job.tiles)
        job = whole(job.group - 1);
      const int skipped = clamp_index(start - job_start, job.tiles);
      shared.first_job = {job.group, job.first_tile + skipped, job.tiles - skipped, job.end};
    }
    __syncthreads();
    if (left_ > 0) take(shared.first_job);
  }

  /// It has no tiles once the block's share is done.
  __device__ const Job& job() const { return job_; }

  /// A whole warp calls this. Each lane looks at a group, so that empty ones pass quickly.
  __device__ void advance() {
    job_.tiles = 0;
    const int groups = params_.groups();
    for (int group = job_.group + 1; left_ > 0 && group < groups; group += WarpLanes::kCount) {
      const Job own = whole(group + min(WarpLanes::index(), groups - 1 - group));
      const unsigned busy = WarpLanes::ballot(own.tiles > 0);
      if (busy == 0) continue;
      const int lane = __ffs(static_cast<int>(busy)) - 1;
      take({group + lane, WarpLanes::from(lane, own.first_tile), WarpLanes::from(lane, own.tiles),
            WarpLanes::from(lane, own.end)});
      return;
    }
  }

 private:
  __device__ void take(const Job& job) {
    job_ = job;
    job_.tiles = clamp_index(left_, job.tiles);
    left_ -= job_.tiles;
  }

  /// From the first key that any of the group's rows has, to the last.
  __device__ Job whole(int group) const {
    int start = kMostKeys;
    int end = 0;
    const Ranges& ranges = params_.step.ranges;
    const int request = params_.groups_per_request.quotient(group);
    const int first_token = params_.groups_per_request.remainder(group) * params_.group_rows;
    const int last_token = min(first_token + params_.group_rows, ranges.tokens()) - 1;
#pragma unroll
    for (int member = 0; member < kMostRows; ++member) {
      const Range range = ranges.of(request, min(first_token + member, last_token));
      if (range.length > 0) {
        start = min(start, range.start);
        end = max(end, range.end());
      }
    }
    const int first_tile = start / kTileKeys;
    return {group, first_tile, max(ceil_div(end, kTileKeys) - first_tile, 0), end};
  }

  const Params& params_;
  Job job_{};
  std::int64_t left_;  ///< The tiles that follow the job's.
};

}  // namespace octavo::gpu::scoring

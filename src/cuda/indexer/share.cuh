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
  int token;
  bool exists;

  __device__ Row(const Params& params, int group, int member)
      : request(params.groups_per_request.quotient(group)) {
    const Ranges& ranges = params.step.ranges;
    const int wanted = params.groups_per_request.remainder(group) * params.group_rows + member;
    exists = wanted < ranges.tokens();
    token = min(wanted, ranges.tokens() - 1);
    index = request * ranges.tokens() + token;
  }

  __device__ Range load_range(const Params& params) const {
    const Range range = params.step.ranges.of(request, token);
    return {range.start, exists ? range.length : 0};
  }
};

/// Some of one group's tiles. Tile `t` starts at key `t * kTileKeys`.
struct alignas(16) Job {
  int group;
  int first_tile;
  int tiles;
  int end;  ///< Of all the group's keys, as the ranges were when the job was made.

  bool operator==(const Job&) const = default;
};

/// From the first key that any of the group's rows has, to the last.
template <int kMostRows, int kRowsInFlight = kMostRows>
__device__ __forceinline__ Job whole_job(const Params& params, int group) {
  int start = kMostKeys;
  int end = 0;
  const Ranges& ranges = params.step.ranges;
  const int request = params.groups_per_request.quotient(group);
  const int first_token = params.groups_per_request.remainder(group) * params.group_rows;
  const int last_token = min(first_token + params.group_rows, ranges.tokens()) - 1;
#pragma unroll kRowsInFlight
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

/// Each warp that wants the block's jobs walks through them with a copy of its own.
template <int kMostRows>
class Share {
 public:
  Share() = default;

  /// The first `tiles` of the line, from `first` on.
  __device__ Share(const Job& first, std::int64_t tiles) : left_(tiles) { take(first); }

  /// It has no tiles once the block's share is done.
  __device__ const Job& job() const { return job_; }

  /// Those of the job and of all later ones.
  __device__ std::int64_t tiles() const { return job_.tiles + left_; }

  /// Removes up to `most` of the job's first tiles, and returns them as a job of their own.
  __device__ Job split_off(int most) {
    const Job first{job_.group, job_.first_tile, min(job_.tiles, most), job_.end};
    job_.first_tile += first.tiles;
    job_.tiles -= first.tiles;
    return first;
  }

  /// A whole warp calls this. Each lane looks at a group, so that empty ones pass quickly.
  __device__ void advance(const Params& params) {
    job_.tiles = 0;
    const int groups = params.groups();
    for (int group = job_.group + 1; left_ > 0 && group < groups; group += WarpLanes::kCount) {
      const Job own =
          whole_job<kMostRows, 2>(params, group + min(WarpLanes::index(), groups - 1 - group));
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

  Job job_;
  std::int64_t left_;  ///< The tiles that follow the job's.
};

/// The groups whose tiles one of the block's first `kThreads` adds up.
template <int kThreads, int kMostRows>
class Stretch {
 public:
  using Scan = BlockScan<std::int64_t, kThreads>;

  __device__ explicit Stretch(const Params& params) {
    const int per_thread = ceil_div(params.groups(), kThreads);
    first_group_ = static_cast<int>(threadIdx.x) * per_thread;
    const int count = min(params.groups() - first_group_, per_thread);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      last_ = whole_job<kMostRows>(params, first_group_ + i);
      tiles_ += last_.tiles;
    }
  }

  __device__ const Job& last_job() const { return last_; }

  /// All of the threads call this. It is true in exactly one, which gets the block's `share`.
  __device__ bool finds(Share<kMostRows>& share, const Params& params, Scan& scan) const {
    const auto [before, total] = scan.of(tiles_);
    const auto quota = static_cast<std::int64_t>(__umul64hi(total, params.block_fraction)) + 1;
    const std::int64_t start = quota * blockIdx.x;
    share = {};
    if (start >= total) return threadIdx.x == 0;
    if (start < before || start >= before + tiles_) return false;
    Job job = last_;
    std::int64_t job_start = before + tiles_ - job.tiles;
#pragma unroll 1
    for (; job_start > start && job.group > first_group_; job_start -= job.tiles) {
      job = whole_job<kMostRows, 2>(params, job.group - 1);
    }
    const int skipped = clamp_index(start - job_start, job.tiles);
    share = {{job.group, job.first_tile + skipped, job.tiles - skipped, job.end},
             total - start < quota ? total - start : quota};
    return true;
  }

 private:
  int first_group_;
  Job last_{};
  std::int64_t tiles_ = 0;
};

}  // namespace octavo::gpu::scoring

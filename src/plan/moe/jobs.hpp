// The work of the tiled MoE kernel, as one list of *jobs* that its blocks draw in order.
//
// First come the tiles of gate_up, and then those of down, a *slab* of channels at a time. Soon
// after a slab come the jobs that combine its products, so that those need little room. A job
// depends only on earlier ones, which running blocks have already drawn. So nothing waits for a
// block that has yet to start.
#pragma once

#include "numeric/host_device.hpp"
#include "numeric/integer.hpp"

namespace octavo::plan::tiled {

inline constexpr int kSlabBuffers = 3;  ///< Slabs take turns in these.

/// So many jobs must have added to this counter. With a count of 0 it is met from the start.
struct Condition {
  int counter = 0;
  int count = 0;
};

struct Job {
  // NOLINTNEXTLINE(performance-enum-size): with a narrower one, a job is copied byte by byte.
  enum class Kind { gate_up, down, combine, end };

  Kind kind = Kind::end;
  int group = 0;
  int slab = 0;
  int part = 0;  ///< The first tile across the channels, or the share of a slab that it combines.
  int tiles = 1;
};

/// What the host knows of the list.
struct JobCounts {
  int gate_up_tiles = 0;  ///< For each group, as is the next.
  int down_tiles = 0;
  int slab_tiles = 0;
  int job_tiles = 0;  ///< The most in a job of down.
  int combines = 0;   ///< For each slab.
  int lag = 0;        ///< Jobs between a slab and its combining, in which its last tiles finish.

  OCTAVO_HOST_DEVICE int slabs() const { return ceil_div(down_tiles, slab_tiles); }

  OCTAVO_HOST_DEVICE int tiles_of(int slab) const {
    const int left = down_tiles - slab * slab_tiles;
    return left < slab_tiles ? left : slab_tiles;
  }

  /// Of down, for each group.
  OCTAVO_HOST_DEVICE int jobs_of(int slab) const { return ceil_div(tiles_of(slab), job_tiles); }

  /// The first counter deals the jobs. Each slab has two more, and each group one.
  OCTAVO_HOST_DEVICE int counters(int groups) const { return 1 + 2 * slabs() + groups; }
};

class JobList {
 public:
  static constexpr int kDealer = 0;

  OCTAVO_HOST_DEVICE JobList(const JobCounts& counts, int groups)
      : counts_(counts),
        groups_(groups),
        slabs_(counts.slabs()),
        full_jobs_(counts.jobs_of(0)),
        last_jobs_(counts.jobs_of(slabs_ - 1)) {}

  OCTAVO_HOST_DEVICE Job at(int index) const {
    const int gate_ups = groups_ * counts_.gate_up_tiles;
    if (index < gate_ups) {
      return {Job::Kind::gate_up, index / counts_.gate_up_tiles, 0, index % counts_.gate_up_tiles};
    }
    index -= gate_ups;
    // After the lag, a slab's worth of tiles alternates with a slab's combines, while tiles last.
    const int slab_jobs = groups_ * full_jobs_;
    const int lag = least(counts_.lag, slab_jobs);
    const int period = slab_jobs + counts_.combines;
    const int periods = index < lag ? 0 : (index - lag) / period;
    const int place = index - lag - periods * period;
    const int downs = groups_ * ((slabs_ - 1) * full_jobs_ + last_jobs_);
    const int downs_before = least(lag + periods * slab_jobs + least(place, slab_jobs), downs);
    if (place < slab_jobs && downs_before < downs) return down(downs_before, slab_jobs);
    const int combine = index - downs_before;
    if (combine >= slabs_ * counts_.combines) return {};
    return {Job::Kind::combine, 0, combine / counts_.combines, combine % counts_.combines};
  }

  /// What the job adds to when it is done.
  OCTAVO_HOST_DEVICE int counter_of(const Job& job) const {
    if (job.kind == Job::Kind::gate_up) return gated(job.group);
    return job.kind == Job::Kind::down ? multiplied(job.slab) : combined(job.slab);
  }

  /// Until what it reads has been written.
  OCTAVO_HOST_DEVICE Condition inputs_of(const Job& job) const {
    if (job.kind == Job::Kind::down) return {gated(job.group), counts_.gate_up_tiles};
    if (job.kind != Job::Kind::combine) return {};
    return {multiplied(job.slab), groups_ * jobs_of(job.slab)};
  }

  /// Until what it overwrites has been read.
  OCTAVO_HOST_DEVICE Condition room_for(const Job& job) const {
    if (job.kind != Job::Kind::down || job.slab < kSlabBuffers) return {};
    return {combined(job.slab - kSlabBuffers), counts_.combines};
  }

 private:
  OCTAVO_HOST_DEVICE static int least(int one, int other) { return one < other ? one : other; }

  OCTAVO_HOST_DEVICE static int multiplied(int slab) { return 1 + 2 * slab; }
  OCTAVO_HOST_DEVICE static int combined(int slab) { return 2 + 2 * slab; }
  OCTAVO_HOST_DEVICE int gated(int group) const { return 1 + 2 * slabs_ + group; }

  OCTAVO_HOST_DEVICE int jobs_of(int slab) const {
    return slab + 1 < slabs_ ? full_jobs_ : last_jobs_;
  }

  OCTAVO_HOST_DEVICE Job down(int number, int slab_jobs) const {
    const int slab = number / slab_jobs;
    const int place = number - slab * slab_jobs;
    const int first = place % jobs_of(slab) * counts_.job_tiles;
    return {Job::Kind::down, place / jobs_of(slab), slab, slab * counts_.slab_tiles + first,
            least(counts_.job_tiles, counts_.tiles_of(slab) - first)};
  }

  JobCounts counts_;
  int groups_;
  int slabs_;
  int full_jobs_;  ///< `JobCounts::jobs_of` divides, which a GPU does slowly.
  int last_jobs_;
};

}  // namespace octavo::plan::tiled

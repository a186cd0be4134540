// The MoE layer for a few tokens, as two launches that only stream weights.
//
// Choices of one expert make a *group*, of at most eight. An *item* is a group's product with a
// *strip* of 16 channels, and takes a *step* for every 256 values of K. A block has whole *units*,
// which are all the items that some results need: a strip of the gate with one of up, or the same
// strip of down in every group. So no sum ever leaves its block.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "numeric/host_device.hpp"
#include "numeric/integer.hpp"
#include "plan/moe_problem.hpp"
#include "plan/target.hpp"

namespace octavo::plan::streamed {

inline constexpr int kMostRows = 512;  ///< Every block sorts them all, in quadratic time.
inline constexpr int kMostGroupRows = 8;
inline constexpr int kStripRows = 16;
inline constexpr int kDepth = 256;
inline constexpr int kTokenBytes = kDepth * 2;  ///< Of one row in a step.
inline constexpr int kPartCols = 32;            ///< The fewest 8-bit codes that share a scale.
inline constexpr int kParts = kDepth / kPartCols;
inline constexpr int kGroupsBytes = 28 * kMostRows + 128;

constexpr bool has_kernel(const format::Description& weights) {
  return weights.has_records || !weights.is_packed();
}

/// As many as have the registers for a step's codes.
constexpr int most_warps(const format::Description& weights) {
  return weights.has_records ? 24 : 16;
}

/// One product's launch.
struct Pass {
  int round_units = 0;  ///< How many units' sums fit in shared memory at once.
  int stage_bytes = 0;  ///< For each warp: a step's tokens, and then its scales.
  int shared_bytes = 0;
};

struct Workspace {
  Matrix hidden;  ///< A row for each choice.
  std::size_t bytes = 0;
};

struct Launch {
  int blocks = 0;
  int warps = 0;
  int group_rows = 0;  ///< The most in one group.
  bool quantizes = false;
  Pass gate_up;
  Pass down;

  /// With no memory it only measures.
  Workspace place(const MoeProblem& problem, std::byte* memory) const;
};

/// Nothing, unless these kernels can run the problem and should be the quickest way.
std::optional<Launch> launch_for(const MoeProblem& problem, const Target& target);

std::string describe(const Launch& launch);

/// Deals some items' steps to warps, in equal runs. So an item may be shared by several warps.
class Deal {
 public:
  OCTAVO_HOST_DEVICE Deal(int items, int steps, const Divisor& warps)
      : steps_(steps),
        total_(items * steps),
        each_(total_ > 0 ? warps.quotient(total_ - 1) + 1 : 1) {}

  OCTAVO_HOST_DEVICE int first_step(int warp) const {
    return warp * each_ < total_ ? warp * each_ : total_;
  }
  OCTAVO_HOST_DEVICE int first_warp(int item) const { return warp_of(item * steps_); }
  OCTAVO_HOST_DEVICE int last_warp(int item) const { return warp_of((item + 1) * steps_ - 1); }

 private:
  OCTAVO_HOST_DEVICE int warp_of(unsigned step) const {
    return static_cast<int>(step / static_cast<unsigned>(each_));
  }

  int steps_;
  int total_;
  int each_;
};

}  // namespace octavo::plan::streamed

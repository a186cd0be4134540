// What a planner needs to know of a problem, and which kernels can run it.
#pragma once

#include <cstdint>
#include <string>

#include "plan/kernel_table.hpp"
#include "plan/problem.hpp"

namespace octavo::plan {

inline constexpr std::int64_t kTmaPitchLimit = std::int64_t{1} << 40;  ///< Bytes between rows.

/// All that the choice of a kernel depends on.
struct Request {
  Backend backend = Backend::reference;
  const char* obstacle = nullptr;  ///< Why no sm90 kernel can run the problem, if none can.
  Format format = Format::fp8;
  int m = 0;
  int n = 0;
  int k = 0;
  int block_rows = 0;  ///< The weights' block.
  int block_cols = 0;
  int sms = 0;  ///< How many may be used.
  bool capped = false;
  bool batch_invariant = false;

  static Request of(const MatmulProblem& problem, const Target& target);
  static Request of(const W4A8Problem& problem, const Target& target);
  bool operator==(const Request&) const = default;
};

/// The sm80 kernel's tile is a square of this side.
inline constexpr int kAnyLayoutTile = 64;

bool tma_can_read(const ConstMatrix& codes);

/// Whether each aligned run of `span` indices lies within one block.
bool blocks_hold(int span, std::int64_t block, int extent);

/// Whether the kernel's scales are fine enough for the request's blocks.
bool reads_scales(const KernelShape& shape, const Request& request);

/// The sm80 kernel's launch. `detour` is why an sm90 device runs it, or null.
std::string describe_any_layout(int blocks, const char* detour);

}  // namespace octavo::plan

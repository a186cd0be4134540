// Planning: a pure function from a problem and a target to a launch.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/kernel_table.hpp"
#include "plan/problem.hpp"
#include "plan/schedule.hpp"
#include "plan/shared_layout.hpp"

namespace octavo::plan {

inline constexpr int kMaxSplit = 8;  ///< The largest cluster that every sm90 device can launch.
inline constexpr std::int64_t kTmaPitchLimit = std::int64_t{1} << 40;  ///< Bytes between rows.

/// All that the choice among sm90 kernels depends on.
struct Request {
  int m = 0;
  int n = 0;
  int k = 0;
  int block_rows = 0;  ///< The weights' block.
  int block_cols = 0;
  int sms = 0;  ///< How many may be used.
  bool capped = false;
  bool batch_invariant = false;

  static Request of(const MatmulProblem& problem, const Target& target);
  bool operator==(const Request&) const = default;
};

/// The free choices in an sm90 launch.
struct Choice {
  int kernel = 0;  ///< An index into `kKernels`.
  int split = 1;
  Multicast multicast = Multicast::none;
  int stages = 0;

  const KernelShape& shape() const { return kKernels.at(kernel); }
  int cluster() const { return multicast == Multicast::none ? split : 2; }
  SharedLayout layout() const { return shared_layout(shape(), stages, split); }
};

struct MatmulPlan {
  Backend backend = Backend::reference;
  const char* detour = nullptr;  ///< Why an sm90 device runs the sm80 kernel, if it does.
  int blocks = 0;
  /// Whether to start while the preceding kernel ends. Not under a cap on SMs: blocks that wait
  /// for their turn would hold the SMs that the cap keeps free.
  bool overlaps = true;
  Choice choice{};  ///< For sm90.
};

/// The sm80 kernel's tile is a square of this side.
inline constexpr int kAnyLayoutTile = 64;

bool tma_can_read(const ConstMatrix& codes);

/// The plan that the cost model expects to be fastest.
MatmulPlan best_plan(const MatmulProblem& problem, const Target& target);

/// Every plan that the cost model weighs, for tests and tuning. Each gives right results.
std::vector<MatmulPlan> all_plans(const MatmulProblem& problem, const Target& target);

std::string describe(const KernelShape& shape);
std::string describe(const MatmulPlan& plan);

}  // namespace octavo::plan

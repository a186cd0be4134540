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
  const char* obstacle = nullptr;  ///< Why no tuned GPU kernel can run the problem, if none can.
  Format format = Format::fp8;
  int m = 0;
  int n = 0;
  int k = 0;
  int block_rows = 0;  ///< The weights' block.
  int block_cols = 0;
  int experts = 0;       ///< In grouped work, how many are expected to have `m` rows each.
  int sms = 0;           ///< How many may be used.
  int shared_bytes = 0;  ///< In each of them.
  CpuIsa isa = CpuIsa::portable;
  bool capped = false;
  bool batch_invariant = false;

  static Request of(const MatmulProblem& problem, const Target& target);
  static Request of(const W4A8Problem& problem, const Target& target);
  bool operator==(const Request&) const = default;
};

/// The any-layout kernels' tile is a square of this side.
inline constexpr int kAnyLayoutTile = 64;

bool tma_can_read(const ConstMatrix& matrix);

/// Whether each aligned run of `span` indices lies within one block.
bool blocks_hold(int span, std::int64_t block, int extent);

/// Whether the kernel's scales are fine enough for the request's blocks.
bool reads_scales(const KernelShape& shape, const Request& request);

/// What every plan says, whichever kernel it names.
struct Route {
  Backend backend = Backend::reference;
  CpuIsa isa = CpuIsa::portable;
  const char* detour = nullptr;  ///< Why a GPU runs the any-layout kernel, if it does.
  int blocks = 0;
  /// Whether to start while the preceding kernel ends. Not under a cap on SMs: blocks that wait
  /// for their turn would hold the SMs that the cap keeps free.
  bool overlaps = true;

  /// With a block for each of `tiles`, as far as the cap allows.
  static Route of(const Request& request, std::int64_t tiles = 0);

  bool is_tuned() const { return is_gpu(backend) && detour == nullptr; }
};

std::string describe_untuned(const Route& route);

}  // namespace octavo::plan

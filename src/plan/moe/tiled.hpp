// The MoE layer for many tokens on sm90: a launch that routes, and one that does all the rest.
//
// A *group* is some of one expert's rows. A tile is a group by 256 channels, which take wgmma's
// rows. So a tile can be as narrow as its group, and a gate and its up lie in one tile.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "plan/moe/jobs.hpp"
#include "plan/moe_problem.hpp"
#include "plan/sm90/kernel_shape.hpp"
#include "plan/target.hpp"

namespace octavo::plan::tiled {

inline constexpr int kChannels = 256;
inline constexpr int kHalfChannels = kChannels / 2;  ///< Each half comes in one copy.
inline constexpr int kStrips = kChannels / sm90::kWarpRows;
inline constexpr int kDepth = 128;
inline constexpr int kTokenStep = 16;  ///< A tile's width is a multiple of this.
inline constexpr int kMostChoices = 32;

inline constexpr int kConsumerWarps = 8;  ///< Each has a strip in both halves.
inline constexpr int kThreads = (kConsumerWarps + sm90::kWarpsPerGroup) * kWarpSize;

inline constexpr int kMostStages = 8;
inline constexpr int kFixedBytes = 27 * 1024;  ///< Of shared memory, after the stages.

struct KernelShape {
  format::Operands operands;
  int most_tokens = 0;  ///< Whose sums fit in the registers.
};

/// Records by FP8 tokens measure no faster: their promotion leaves no registers in which to decode
/// one record while another is multiplied.
inline constexpr std::array kKernels = {
    KernelShape{{Format::fp8, DType::fp8}, 128},
    KernelShape{{Format::uint4, DType::bf16}, 144},
    KernelShape{{Format::uint4, DType::fp16}, 144},
    KernelShape{{Format::e2m1, DType::bf16}, 160},
};

/// What one of the two products needs to know of a row.
struct alignas(8) RowFactor {
  int index;
  float factor;
};

/// A choice of a local expert. The routing launch lists them by expert.
struct alignas(16) Row {
  RowFactor token;
  RowFactor choice;  ///< Among those of all tokens.
};

struct alignas(16) Group {
  int expert;
  int first_row;
  int rows;
  int siblings;  ///< The expert's other groups, which read the same weights.
};

struct alignas(8) Counts {
  int rows;
  int groups;

  OCTAVO_HOST_DEVICE Counts operator+(const Counts& other) const {
    return {rows + other.rows, groups + other.groups};
  }
};

/// A stage holds tokens, then weights, and then any scales for FP8 tokens and weights.
struct StageLayout {
  int tokens = 0;  ///< The most in a group.
  int weights_offset = 0;
  int scales_offset = 0;
  int bytes = 0;
};

/// Products pass through the stages too, in *pieces*: all the choices of one token, in one tile.
struct Combining {
  static constexpr int kStageBytes = 32 * 1024;

  int stage_pieces = 0;
  int job_stages = 0;
};

struct Workspace {
  Quantized tokens;  ///< Unless the layer has to quantise them, there are no rows.
  Quantized hidden;
  /// For each tile of each slab's buffer, a row for each choice.
  Matrix products;
  Row* rows = nullptr;
  Group* groups = nullptr;
  bool* is_local = nullptr;  ///< For each choice.
  Counts* totals = nullptr;  ///< Of the local experts.
  int* counters = nullptr;
  std::size_t bytes = 0;
};

struct Launch {
  int kernel = 0;  ///< An index into `kKernels`.
  int blocks = 0;
  StageLayout stage;
  int stages = 0;
  int most_groups = 0;
  JobCounts jobs;
  Combining combining;

  const KernelShape& shape() const { return kKernels.at(kernel); }
  int shared_bytes() const { return stages * stage.bytes + kFixedBytes; }

  /// With no memory it only measures.
  Workspace place(const MoeProblem& problem, std::byte* memory) const;
};

/// Nothing, unless a kernel can run the problem.
std::optional<Launch> launch_for(const MoeProblem& problem, const Target& target);

/// For a layer whose inputs may be FP8. Nothing, if no kernel can run it either way.
std::optional<DType> best_input_type(MoeProblem problem, const Target& target);

std::string describe(const Launch& launch);

}  // namespace octavo::plan::tiled

// The matmul that takes any strides and any blocks. It reads codes a byte at a time and widens
// them to fp16, which every sm80 tensor core multiplies exactly.
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/element.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/warp.cuh"
#include "numeric/integer.hpp"
#include "plan/tickets.hpp"

namespace octavo::gpu {
namespace {

constexpr int kSide = plan::kAnyLayoutTile;  // Tokens, channels and values of K in one step.
constexpr int kThreads = 128;                // Each warp takes 16 tokens by all the channels.
constexpr int kFragments = kSide / 8;

/// One operand's share of a step. The padding puts a fragment's eight rows in different banks.
struct Panel {
  alignas(16) __half values[kSide][kSide + 8];
  float scales[kSide];

  __device__ std::uint32_t pair(int row, int col) const {
    return *reinterpret_cast<const std::uint32_t*>(&values[row][col]);
  }
};

/// A range of K within one scale block.
struct Step {
  int block;
  int first;
  int width;
};

__device__ __forceinline__ void fill(Panel& panel, const ConstQuantized& source, int first_row,
                                     const Step& step) {
  const int rows = static_cast<int>(source.codes.rows) - first_row;
  const int thread = static_cast<int>(threadIdx.x);
  // Neighbouring threads follow the denser axis.
  const bool along_k = llabs(source.codes.col_stride) <= llabs(source.codes.row_stride);
#pragma unroll 8
  for (int line = thread / kSide; line < kSide; line += kThreads / kSide) {
    const int row = along_k ? line : thread % kSide;
    const int col = along_k ? thread % kSide : line;
    const bool exists = row < rows && col < step.width;
    panel.values[row][col] = decode_fp8(
        exists ? *element<Fp8::Code>(source.codes, first_row + row, step.first + col) : 0);
  }
  if (thread < kSide) {
    const int row = first_row + min(thread, rows - 1);
    panel.scales[thread] =
        *element<float>(source.scales, row / static_cast<int>(source.block.rows), step.block);
  }
}

/// A thread holds, of each 16 x 8 fragment, rows `row` and `row + 8` at `col` and `col + 1`.
struct Sums {
  int row = static_cast<int>(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4);
  int col = static_cast<int>(threadIdx.x % 4 * 2);
  float values[kFragments][4] = {};

  template <class Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(fragment, i, row + i / 2 * 8, fragment * 8 + col + i % 2);
    }
  }
};

__device__ __forceinline__ void accumulate(Sums& sums, const Panel& a, const Panel& b, int width) {
  float partial[kFragments][4] = {};
  for (int first = 0; first < width; first += 16) {
    const int k = first + sums.col;
    const std::uint32_t tokens[] = {a.pair(sums.row, k), a.pair(sums.row + 8, k),
                                    a.pair(sums.row, k + 8), a.pair(sums.row + 8, k + 8)};
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      const int channel = fragment * 8 + sums.row % 8;
      ptx::mma_fp16(partial[fragment], tokens, {b.pair(channel, k), b.pair(channel, k + 8)});
    }
  }
  sums.for_each([&](int fragment, int i, int token, int channel) {
    float& sum = sums.values[fragment][i];
    sum = fmaf(partial[fragment][i], a.scales[token] * b.scales[channel], sum);
  });
}

/// One tile, with the whole block.
__device__ __forceinline__ void multiply_tile(const MatmulProblem& problem, int first_token,
                                              int first_channel) {
  __shared__ Panel a;
  __shared__ Panel b;
  const int block_cols = static_cast<int>(problem.a.block.cols);
  Sums sums;
  for (int k = 0; k < problem.k();) {
    const int left = min(block_cols - k % block_cols, problem.k() - k);
    const Step step{.block = k / block_cols, .first = k, .width = min(left, kSide)};
    fill(a, problem.a, first_token, step);
    fill(b, problem.b, first_channel, step);
    __syncthreads();
    accumulate(sums, a, b, step.width);
    __syncthreads();  // The next step overwrites the panels.
    k += step.width;
  }
  sums.for_each([&](int fragment, int i, int token, int channel) {
    token += first_token;
    channel += first_channel;
    if (token >= problem.m() || channel >= problem.n()) return;
    float value = sums.values[fragment][i];
    if (problem.has_bias()) value += load_float(problem.bias, 0, channel);
    store_float(problem.out, token, channel, value);
  });
}

struct DenseParams {
  MatmulProblem problem;
  int token_tiles;
};

__global__ void __launch_bounds__(kThreads)
    any_layout_matmul(const __grid_constant__ DenseParams params) {
  ptx::wait_for_prior_grid();
  const auto& [problem, token_tiles] = params;
  const std::int64_t tiles = std::int64_t{token_tiles} * ceil_div(problem.n(), kSide);
  for (std::int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    multiply_tile(problem, static_cast<int>(tile % token_tiles) * kSide,
                  static_cast<int>(tile / token_tiles) * kSide);
  }
}

struct GroupedParams {
  GroupedProblem problem;
  plan::GroupedSchedule schedule;
};

__global__ void __launch_bounds__(kThreads)
    any_layout_grouped_matmul(const __grid_constant__ GroupedParams params) {
  ptx::wait_for_prior_grid();
  plan::UnitCursor<WarpLanes, plan::List::all> cursor(
      params.schedule);  // Every warp finds the same tiles.
  for (unsigned unit = blockIdx.x; cursor.seek(unit); unit += gridDim.x) {
    const plan::Tile tile = params.schedule.tile<WarpLanes>(cursor.place_of(unit), 0);
    const MatmulProblem part = params.problem.of({tile.expert, tile.first_token, tile.tokens});
    for (int token = 0; token < tile.tokens; token += kSide) {
      multiply_tile(part, token, tile.first_channel);
    }
  }
}

}  // namespace

void matmul_any_layout(const MatmulProblem& problem, const plan::MatmulPlan& plan,
                       const Context& context) {
  const LaunchShape shape{.blocks = plan.blocks, .threads = kThreads, .overlaps = plan.overlaps};
  launch<any_layout_matmul>(DenseParams{problem, ceil_div(problem.m(), kSide)}, shape,
                            DeviceScope(context.device_index), context.stream);
}

void grouped_matmul_any_layout(const GroupedProblem& problem, const plan::GroupedPlan& plan,
                               const Context& context) {
  const LaunchShape shape{.blocks = plan.blocks, .threads = kThreads, .overlaps = plan.overlaps};
  launch<any_layout_grouped_matmul>(GroupedParams{problem, schedule_of(problem, plan)}, shape,
                                    DeviceScope(context.device_index), context.stream);
}

}  // namespace octavo::gpu

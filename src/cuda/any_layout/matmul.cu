// The matmul that takes any format, strides and blocks. It reads an element at a time and widens it
// to TF32, which holds every code and every 16-bit value, and which every sm80 tensor core takes.
#include <cstdint>

#include "cuda/element.cuh"
#include "cuda/launchers.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/runtime/launch.hpp"
#include "cuda/warp.cuh"
#include "format/table.hpp"
#include "numeric/int8.hpp"
#include "numeric/integer.hpp"
#include "plan/work_index.hpp"

namespace octavo::gpu {
namespace {

constexpr int kSide = plan::SlowLaunch::kTileSide;  // Tokens, channels and values of K in a step.
constexpr int kThreads = 128;  // Each warp takes 16 tokens by all the channels.
constexpr int kFragments = kSide / 8;

/// One operand's share of a step. The padding puts a fragment's eight rows in different banks.
struct Stage {
  std::uint32_t values[kSide][kSide + 4];
  float scales[kSide];
};

/// A range of K within one scale block.
struct Step {
  int block;
  int first;
  int width;
};

/// `value(row, k)` and `scale(row)` are asked only of rows that exist.
__device__ __forceinline__ void fill(Stage& stage, const ConstMatrix& codes, int first_row,
                                     int end_row, const Step& step, auto value, auto scale) {
  const int thread = static_cast<int>(threadIdx.x);
  // Neighbouring threads follow the denser axis.
  const bool along_k = llabs(codes.col_stride) <= llabs(codes.row_stride);
#pragma unroll 4
  for (int line = thread / kSide; line < kSide; line += kThreads / kSide) {
    const int row = along_k ? line : thread % kSide;
    const int col = along_k ? thread % kSide : line;
    const bool exists = row < end_row - first_row && col < step.width;
    stage.values[row][col] = exists ? ptx::to_tf32(value(first_row + row, step.first + col)) : 0;
  }
  if (thread < kSide)
    stage.scales[thread] = scale(first_row + min(thread, end_row - first_row - 1));
}

__device__ __forceinline__ float scale_of(const ConstQuantized& operand, int row, int block) {
  if (operand.scales.data == nullptr) return 1;
  return load_float(operand.scales, row / static_cast<int>(operand.block.rows), block);
}

__device__ __forceinline__ float token_value(const ConstMatrix& codes, int row, int k) {
  if (codes.dtype == DType::int8) return *element<std::int8_t>(codes, row, k);
  if (codes.dtype == DType::fp8) return decode_fp8(*element<Fp8::Code>(codes, row, k));
  return load_float(codes, row, k);
}

/// One tile of a dense problem, with the whole block. `Sum` is `int` where sums are exact.
template <class Sum>
class SlowTile {
 public:
  __device__ SlowTile(const Problem& problem, int first_token, int first_channel)
      : problem_(problem), first_token_(first_token), first_channel_(first_channel) {}

  __device__ void multiply(Stage& tokens, Stage& weights) {
    const int block_cols = static_cast<int>(problem_.b.block.cols);
    for (int k = 0; k < problem_.k();) {
      const int left = min(block_cols - k % block_cols, problem_.k() - k);
      const Step step{.block = k / block_cols, .first = k, .width = min(left, kSide)};
      load(tokens, weights, step);
      __syncthreads();
      accumulate(tokens, weights, step.width);
      __syncthreads();  // The next step overwrites the stages.
      k += step.width;
    }
    for_each([&](int fragment, int i, int token, int channel) {
      if (token < problem_.m() - first_token_ && channel < problem_.n() - first_channel_) {
        store(problem_, first_token_ + token, first_channel_ + channel, sums_[fragment][i]);
      }
    });
  }

 private:
  static constexpr bool kExact = std::is_integral_v<Sum>;

  /// Unquantised tokens bring no sums of their rows, so zeros go into the weights, scale and all.
  __device__ void load(Stage& tokens, Stage& weights, const Step& step) const {
    const Tokens& a = problem_.a;
    const Weights& b = problem_.b;
    fill(
        tokens, a.codes, first_token_, problem_.m(), step,
        [&](int m, int k) { return token_value(a.codes, m, k); },
        [&](int m) { return scale_of(a, m, step.block); });
    const bool takes_zeros = !kExact && b.zeros.data != nullptr;
    fill(
        weights, b.codes, first_channel_, problem_.n(), step,
        [&](int n, int k) {
          const float value = format::value_of(b, n, k);
          return takes_zeros ? fmaf(value, scale_of(b, n, 0), -load_float(b.zeros, n, 0)) : value;
        },
        [&](int n) { return takes_zeros ? 1 : scale_of(b, n, step.block); });
  }

  /// A step's sum of integer products is under 2^21, so fp32 holds it exactly.
  __device__ void accumulate(const Stage& a, const Stage& b, int width) {
    float partial[kFragments][4] = {};
    for (int k = quad_; k - quad_ < width; k += 8) {
      const std::uint32_t tokens[] = {a.values[row_][k], a.values[row_ + 8][k],
                                      a.values[row_][k + 4], a.values[row_ + 8][k + 4]};
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        const std::uint32_t* channel = b.values[fragment * 8 + row_ % 8];
        ptx::mma_tf32(partial[fragment], tokens, {channel[k], channel[k + 4]});
      }
    }
    for_each([&](int fragment, int i, int token, int channel) {
      Sum& sum = sums_[fragment][i];
      if constexpr (kExact) {
        sum += static_cast<int>(partial[fragment][i]);
      } else {
        sum = fmaf(partial[fragment][i], a.scales[token] * b.scales[channel], sum);
      }
    });
  }

  __device__ __noinline__ static void store(const Problem& problem, int m, int n, Sum sum) {
    float bias = problem.has_bias() ? load_float(problem.bias, 0, n) : int8::kNoBias;
    float result = 0;
    if constexpr (kExact) {
      if (problem.b.zeros.data != nullptr) {
        bias =
            int8::offset(load_float(problem.b.zeros, n, 0), load_float(problem.a.sums, m, 0), bias);
      }
      result = int8::result(sum, scale_of(problem.b, n, 0), scale_of(problem.a, m, 0), bias);
    } else {
      result = sum + bias;
    }
    if (problem.addend.data != nullptr) result += load_float(problem.addend, m, n);
    store_float(problem.out, m, n, result);
  }

  /// A thread holds, of each 16 x 8 fragment, two neighbouring channels of two tokens.
  __device__ void for_each(auto visit) const {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        visit(fragment, i, row_ + i / 2 * 8, fragment * 8 + 2 * quad_ + i % 2);
      }
    }
  }

  const Problem& problem_;
  int first_token_;
  int first_channel_;
  int row_ = static_cast<int>(threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4);
  int quad_ = static_cast<int>(threadIdx.x % 4);
  Sum sums_[kFragments][4] = {};
};

struct Params {
  Problem problem;
  plan::GroupedSchedule schedule;  ///< If the weights are a stack.
};

template <class Sum>
__global__ void __launch_bounds__(kThreads, 1)
    any_layout_matmul(const __grid_constant__ Params params) {
  __shared__ Stage tokens;
  __shared__ Stage weights;
  __shared__ __align__(8) std::byte room[sizeof(Problem)];
  ptx::wait_for_prior_grid();
  const Problem& problem = params.problem;
  if (!problem.b.is_stack) {
    const int token_tiles = ceil_div(problem.m(), kSide);
    const std::int64_t tiles = std::int64_t{token_tiles} * ceil_div(problem.n(), kSide);
    for (std::int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): without tokens there are no tiles.
      SlowTile<Sum>(problem, static_cast<int>(tile % token_tiles) * kSide,
                    static_cast<int>(tile / token_tiles) * kSide)
          .multiply(tokens, weights);
    }
    return;
  }
  // Every warp finds the same tiles. A group's problem is too large for each thread to keep.
  plan::UnitCursor<WarpLanes, plan::List::all> cursor(params.schedule);
  auto& part = *reinterpret_cast<Problem*>(room);
  for (unsigned unit = blockIdx.x; cursor.seek(unit); unit += gridDim.x) {
    const plan::Tile tile = params.schedule.tile<WarpLanes>(cursor.place_of(unit), 0);
    if (tile.tokens == 0) continue;
    __syncthreads();  // The last tile's stores have read it.
    if (threadIdx.x == 0) part = problem.of({tile.expert, tile.first_token, tile.tokens});
    __syncthreads();
    for (int token = 0; token < tile.tokens; token += kSide) {
      SlowTile<Sum>(part, token, tile.first_channel).multiply(tokens, weights);
    }
  }
}

}  // namespace

void launch_matmul(const Problem& problem, const plan::SlowLaunch& slow, const Queue& queue) {
  const LaunchShape shape{.blocks = slow.blocks, .threads = kThreads, .overlaps = queue.overlaps};
  // A dense problem may have more tiles than a schedule can count.
  const int channels = problem.b.is_stack ? problem.n() : 0;
  const Params params{problem, plan::GroupedSchedule::of(problem.table(), kSide, problem.m(),
                                                         channels, problem.k(), kSide)};
  if (problem.operands().has_exact_sums()) {
    launch<any_layout_matmul<int>>(params, shape, queue.device, queue.stream);
  } else {
    launch<any_layout_matmul<float>>(params, shape, queue.device, queue.stream);
  }
}

}  // namespace octavo::gpu

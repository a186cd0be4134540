// The W4A8 matmul that takes any strides. It reads activations a byte at a time, and uses no shared
// memory: a lane's 16 bytes of packed weights are already its share of two mma.sync operands.
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/element.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/runtime/launch.hpp"
#include "numeric/integer.hpp"
#include "numeric/w4a8.hpp"

namespace octavo::gpu {
namespace {

constexpr int kSide = plan::kAnyLayoutTile;
constexpr int kWarpSide = w4a8::kPackSide;  // Each of four warps takes a quarter of the tile.
constexpr int kThreads = 128;
constexpr int kFragments = kWarpSide / 8;

class WarpTile {
 public:
  __device__ WarpTile(const W4A8Problem& problem, int first_token, int first_channel)
      : problem_(problem), first_token_(first_token), first_channel_(first_channel) {}

  __device__ void add_group(int group) {
    const Int4Weight& b = problem_.b;
    const auto word_of = [&](const ConstMatrix& matrix, std::uint32_t absent) {
      if (matrix.data == nullptr) return absent;
      return *reinterpret_cast<const std::uint32_t*>(
          element<std::byte>(matrix, group, first_channel_ + 4 * row_));
    };
    const std::uint32_t scales = word_of(b.group_scales, w4a8::kUnitScales);
    const std::uint32_t zeros = word_of(b.group_zeros, 0);
#pragma unroll 1
    for (int k = group * w4a8::kGroupCols; k < (group + 1) * w4a8::kGroupCols;
         k += w4a8::kPackSide) {
      const auto* pack = static_cast<const std::byte*>(b.packed.data) +
                         w4a8::byte_of(first_channel_, k, 2 * b.packed.cols);
      const uint4 codes = reinterpret_cast<const uint4*>(pack)[threadIdx.x % 32];
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        const int token = min(8 * i + row_, problem_.m() - 1 - first_token_) + first_token_;
        const std::uint32_t tokens[] = {four_codes(token, k + 4 * quad_),
                                        four_codes(token, k + 16 + 4 * quad_)};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const w4a8::Decoder upper(scales, zeros, 2 * half);
          const w4a8::Decoder lower(scales, zeros, 2 * half + 1);
          const int shift = 4 * half;
          ptx::mma_int8(sums_[half][i],
                        {upper(codes.x >> shift), lower(codes.y >> shift), upper(codes.z >> shift),
                         lower(codes.w >> shift)},
                        tokens);
        }
      }
    }
  }

  __device__ void store() const {
#pragma unroll
    for (int i = 0; i < 2 * kFragments * 4; ++i) {
      const int half = i / 4 / kFragments;
      const int fragment = i / 4 % kFragments;
      const int token = 8 * fragment + 2 * quad_ + i % 2;
      const int channel = 16 * half + i / 2 % 2 * 8 + row_;
      if (token < problem_.m() - first_token_ && channel < problem_.n() - first_channel_) {
        store_one(problem_, first_token_ + token, first_channel_ + channel,
                  sums_[half][fragment][i % 4]);
      }
    }
  }

 private:
  __device__ std::uint32_t four_codes(int token, int k) const {
    std::uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (k + i < problem_.k())
        word |= std::uint32_t{*element<std::uint8_t>(problem_.a.codes, token, k + i)} << 8 * i;
    }
    return word;
  }

  __device__ __noinline__ static void store_one(const W4A8Problem& problem, int m, int n, int sum) {
    float bias = problem.bias.data != nullptr ? load_float(problem.bias, 0, n) : w4a8::kNoBias;
    if (problem.b.zeros.data != nullptr) {
      bias =
          w4a8::offset(load_float(problem.b.zeros, 0, n), load_float(problem.a.sums, m, 0), bias);
    }
    store_float(problem.out, m, n,
                w4a8::result(sum, load_float(problem.b.scales, 0, n),
                             load_float(problem.a.scales, m, 0), bias));
  }

  const W4A8Problem& problem_;
  int first_token_;
  int first_channel_;
  int row_ = static_cast<int>(threadIdx.x % 32 / 4);
  int quad_ = static_cast<int>(threadIdx.x % 4);
  int sums_[2][kFragments][4] = {};
};

struct Params {
  W4A8Problem problem;
  int token_tiles;
};

__global__ void __launch_bounds__(kThreads, 1)
    any_layout_w4a8(const __grid_constant__ Params params) {
  ptx::wait_for_prior_grid();
  const auto& [problem, token_tiles] = params;
  const int warp = static_cast<int>(threadIdx.x / 32);
  const std::int64_t tiles = std::int64_t{token_tiles} * ceil_div(problem.n(), kSide);
  for (std::int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const int first_token = static_cast<int>(tile % token_tiles) * kSide + warp % 2 * kWarpSide;
    const int first_channel = static_cast<int>(tile / token_tiles) * kSide + warp / 2 * kWarpSide;
    if (first_token >= problem.m() || first_channel >= problem.n()) continue;
    WarpTile own(problem, first_token, first_channel);
    for (int group = 0; group < ceil_div(problem.k(), w4a8::kGroupCols); ++group)
      own.add_group(group);
    own.store();
  }
}

}  // namespace

void matmul_any_layout(const W4A8Problem& problem, const plan::MatmulPlan& plan,
                       const Context& context) {
  const LaunchShape shape{.blocks = plan.blocks, .threads = kThreads, .overlaps = plan.overlaps};
  launch<any_layout_w4a8>(Params{problem, ceil_div(problem.m(), kSide)}, shape,
                          DeviceScope(context.device_index), context.stream);
}

}  // namespace octavo::gpu

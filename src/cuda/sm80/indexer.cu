// The indexer's scores with `mma.sync`.
//
// A warp keeps one row's heads in registers, and loads keys straight into its other operand. The
// order along K does not matter, so a lane takes runs of 16 bytes. A group's rows go to different
// warps, which read the same keys at about the same time, and so find them in L1.
#include <cstdint>

#include "cuda/indexer/epilogue.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/sm80/mainloop/fp8_mma.cuh"

namespace octavo::gpu::scoring {
namespace {

using sm80::Fp8Operand;

constexpr int kWarps = kTallestGroup;
constexpr int kThreads = kWarps * WarpLanes::kCount;
constexpr int kSteps = kMostWidth / 32;

/// A lane's quarter of a row of codes: two words for each step along K.
struct Quarter {
  using Run = Pack<std::uint32_t, 4>;

  Run runs[2];

  __device__ static Quarter load(const std::uint8_t* row, int width) {
    Quarter quarter{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int col = (4 * i + WarpLanes::index() % 4) * kCodeAlignment;
      if (col < width) quarter.runs[i] = *reinterpret_cast<const Run*>(row + col);
    }
    return quarter;
  }

  __device__ std::uint32_t word(int step, int i) const {
    return runs[step / 2].values[step % 2 * 2 + i];
  }
};

/// A lane's part of a warp's keys.
struct Strip {
  Quarter keys[2];
  float scale;

  /// Keys outside the range repeat its nearest.
  __device__ static Strip load(const KeyTable& table, int request, Range range, int first_key) {
    Strip strip;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int key = max(first_key + WarpLanes::index() / 4 + 8 * i, range.start);
      const Slot slot = table.find(request, min(key, range.end() - 1));
      strip.keys[i] = Quarter::load(table.codes_at(slot), table.width());
      if (i == WarpLanes::index() % 2) strip.scale = *table.scale_at(slot);
    }
    return strip;
  }
};

template <int kHeads>
class Query {
 public:
  using Products = float[kHeads / 8][4];

  __device__ Query(const ScoreStep& step, int row) {
#pragma unroll
    for (int i = 0; i < kHeads / 8; ++i) {
      const int head = 8 * i + WarpLanes::index() / 4;
      const bool exists = head < step.heads();
      const Quarter codes = Quarter::load(
          element<std::uint8_t>(step.queries.codes, row * step.heads() + (exists ? head : 0), 0),
          exists ? step.keys.width() : 0);
#pragma unroll
      for (int k = 0; k < kSteps; ++k) heads_[i][k].set({codes.word(k, 0), codes.word(k, 1)});
    }
  }

  __device__ void multiply(const Strip& strip, Products& products) const {
    const auto& [upper, lower] = strip.keys;
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      Fp8Operand<4> keys;
      keys.set({upper.word(k, 0), lower.word(k, 0), upper.word(k, 1), lower.word(k, 1)});
#pragma unroll
      for (int i = 0; i < kHeads / 8; ++i) sm80::mma(products[i], keys, heads_[i][k]);
    }
  }

 private:
  Fp8Operand<2> heads_[kHeads / 8][kSteps];
};

/// Where a group has fewer rows than the block has warps, a row's warps take strips by turns.
template <int kHeads>
__device__ __forceinline__ void score_job(const Params& params, const Job& job, int warp) {
  const ScoreStep& step = params.step;
  const int member = warp % params.group_rows;
  const Row row(params, job.group, member);
  const Destination destination = Destination::of(params, row, job);
  const Range& range = destination.range;
  const int stride = kWarps / params.group_rows * kWarpKeys;
  const int end = min((job.first_tile + job.tiles) * kTileKeys, range.end());
  int key = max(job.first_tile * kTileKeys, range.start / kWarpKeys * kWarpKeys) +
            warp / params.group_rows * kWarpKeys;
  if (range.length == 0 || key >= end) return;

  Strip upcoming = Strip::load(step.keys, row.request, range, key);
  const Query<kHeads> query(step, row.index);
  const Epilogue<kHeads, 1> epilogue(&destination, [&](int, int head) {
    return head < step.heads() ? load_float(step.queries.weights, row.index, head) : 0;
  });
#pragma unroll 1
  for (; key < end; key += stride) {
    const Strip strip = upcoming;
    if (key + stride < end) upcoming = Strip::load(step.keys, row.request, range, key + stride);
    typename Query<kHeads>::Products products = {};
    query.multiply(strip, products);
    typename Epilogue<kHeads, 1>::Sums sums;
    epilogue.weigh([&](int i) { return products[i / 4][i % 4]; }, sums);
    epilogue.store(params, sums, sm80::kSumsFactor, key + epilogue.own_key(), {strip.scale});
  }
}

template <int kHeads>
__global__ void __launch_bounds__(kThreads, 1) score_keys(const __grid_constant__ Params params) {
  using OwnStretch = Stretch<kThreads, kTallestGroup>;
  __shared__ OwnStretch::Scan scan;
  __shared__ Share<kTallestGroup> found;
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  Share<kTallestGroup> share;
  if (OwnStretch(params).finds(share, params, scan)) found = share;
  __syncthreads();
  const int warp = uniform_warp();
  for (share = found; share.job().tiles > 0; share.advance(params)) {
    score_job<kHeads>(params, share.job(), warp);
  }
}

}  // namespace

void launch_sm80(const Params& params, int heads, const DeviceScope& device, void* stream) {
  const LaunchShape shape{.blocks = params.step.sm_count, .threads = kThreads};
  if (heads == kFewHeads) {
    launch<score_keys<kFewHeads>>(params, shape, device, stream);
  } else {
    launch<score_keys<kMostHeads>>(params, shape, device, stream);
  }
}

}  // namespace octavo::gpu::scoring

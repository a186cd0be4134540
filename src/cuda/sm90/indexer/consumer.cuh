// A warpgroup that scores every other tile of its block's jobs.
#pragma once

#include "cuda/sm90/indexer/consuming.cuh"

namespace octavo::gpu::scoring {

template <class L>
class Consumer {
 public:
  __device__ Consumer(Shared<L>& shared, const sm90::Thread& thread)
      : shared_(shared),
        own_key_(thread.warp % sm90::kWarpsPerGroup * kWarpKeys + Finish::own_key()),
        tile_(thread.warpgroup()) {}

  __device__ void run(const Params& params) {
    for_each_job(shared_, [&](int buffer, int tiles) {
      if (tile_ < tiles) score_job(params, buffer, tiles);
      tile_ -= tiles;
    });
  }

 private:
  using Finish = Epilogue<L::kHeads, L::kRows>;
  using Products = float[L::kColumns / 2];

  /// A tile's stores need no accumulators, so they wait until the next multiplies.
  __device__ void score_job(const Params& params, int buffer, int tiles) {
    const auto& brief = shared_.briefs[buffer];
    const Finish epilogue(brief.rows,
                          [&](int row, int head) { return brief.weights[row * L::kHeads + head]; });
    const ptx::WgmmaOperand heads(shared_.queries[buffer]);
    const int first_key = brief.job.first_tile * kTileKeys + own_key_;
    typename Finish::Sums sums = {};
    float scales[Finish::kOwnKeys] = {};
    const auto store_previous = [&] {
      epilogue.store(params, sums, 1, first_key + (tile_ - kConsumers) * kTileKeys, scales);
    };
#pragma unroll 1
    for (; tile_ < tiles; tile_ += kConsumers, stage_.advance(kConsumers)) {
      Products products;
      shared_.stages.wait_until_full(stage_);
      const ptx::WgmmaOperand codes(shared_.keys[stage_.index]);
      ptx::wgmma_begin();
      start_multiplying(products, codes, heads);
      // The branch also keeps ptxas from putting them between the wgmmas.
      if (tile_ >= kConsumers) store_previous();
#pragma unroll
      for (int i = 0; i < Finish::kOwnKeys; ++i)
        scales[i] = shared_.scales[stage_.index][own_key_ + 8 * i];
      ptx::wgmma_wait<0>(products);
      ptx::arrive(&shared_.stages.empty[stage_.index]);
      epilogue.weigh([&](int i) { return products[i]; }, sums);
    }
    store_previous();
  }

  Shared<L>& shared_;
  int own_key_;
  int tile_;  ///< The next, counted from the start of the job.
  Position<kStages> stage_{tile_};
};

}  // namespace octavo::gpu::scoring

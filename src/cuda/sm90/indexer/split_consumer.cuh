// A warpgroup that scores every tile for four rows, with one instruction for each product.
//
// Arithmetic beside a wgmma slows it, so this is faster than a ReLU and an FMA, though it
// multiplies more columns. Both consumers use the same keys, which halves what L2 must deliver.
#pragma once

#include "cuda/sm90/indexer/consuming.cuh"
#include "cuda/sm90/indexer/linear_half.cuh"

namespace octavo::gpu::scoring {

template <class L>
class SplitConsumer {
 public:
  __device__ SplitConsumer(Shared<L>& shared, const sm90::Thread& thread)
      : shared_(shared), thread_(thread) {}

  __device__ void run(const Params& params) {
    for_each_job(shared_, [&](int buffer, int tiles) { score_job(params, buffer, tiles); });
  }

 private:
  using Weights = LinearHalf<L::kHeads>::Weights;
  using Sums = float[2][2];  ///< For two keys, over the even heads and over the odd ones.

  // No wgmma is wide enough for a band of 64 heads. The *front* is weighed while the *back*
  // multiplies. With few heads there is only the back.
  static constexpr int kFrontHeads = L::kHeads - kFewHeads;
  static constexpr int kFrontColumns = kFrontHeads * kWovenRows;
  static constexpr int kBackColumns = L::kBandColumns - kFrontColumns;
  static_assert(L::kRows == kConsumers * kWovenRows);

  __device__ void score_job(const Params& params, int buffer, int tiles) {
    const auto& brief = shared_.briefs[buffer];
    std::byte* const band =
        &shared_.queries[buffer][thread_.warpgroup() * L::kBandColumns * kMostWidth];
    const int row = thread_.warpgroup() * kWovenRows + (thread_.lane & (kWovenRows - 1));
    Weights weights;
#pragma unroll
    for (int head = 0; head < L::kHeads; ++head) {
      weights[head] = brief.weights[row * L::kHeads + head] / 2;
    }
    LinearHalf<L::kHeads>(band, thread_).append(weights, shared_.extremes);
    const Destination destination = brief.rows[row];

    const ptx::WgmmaOperand heads(band);
    const int own_key = thread_.warp % sm90::kWarpsPerGroup * kWarpKeys + thread_.row();
    const int first_key = brief.job.first_tile * kTileKeys + own_key;
    with_conversion(params.step, [&](auto convert) {
      Pack<float, 2> scores{};
      int key = -kTileKeys;  // Of the scores. No row has it.
      const auto store = [&] {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          destination.store(params, key + 8 * i, convert(scores.values[i]));
        }
      };
      shared_.stages.wait_until_full(stage_);
#pragma unroll 1
      for (int tile = 0; tile < tiles; ++tile) {
        // Stores need no accumulators, so they fill the wait for the next tile's back.
        scores = score_tile(heads, weights, own_key, tile + 1 == tiles, store);
        key = first_key + tile * kTileKeys;
      }
      store();
    });
  }

  /// The stage is full, and on return so is the job's next.
  __device__ Pack<float, 2> score_tile(ptx::WgmmaOperand heads, const Weights& weights, int own_key,
                                       bool is_last, const auto& meanwhile) {
    const int stage = stage_.index;
    const ptx::WgmmaOperand codes(shared_.keys[stage]);
    float front[kFrontHeads > 0 ? kFrontColumns / 2 : 1];
    float back[kBackColumns / 2];
    ptx::wgmma_begin();
    if constexpr (kFrontHeads > 0) start_multiplying(front, codes, heads);
    start_multiplying(back, codes, heads + kFrontColumns * kMostWidth);
    const float scales[] = {shared_.scales[stage][own_key], shared_.scales[stage][own_key + 8]};
    Sums sums = {};
    if constexpr (kFrontHeads > 0) {
      ptx::wgmma_wait<1>(front);
      weigh<0>(front, weights, sums);
    }
    // The branch also keeps ptxas from waiting for the back before it has weighed the front.
    stage_.advance();
    if (!is_last) shared_.stages.wait_until_full(stage_);
    meanwhile();
    ptx::wgmma_wait<0>(back);
    ptx::arrive(&shared_.stages.empty[stage]);
    weigh<kFrontHeads>(back, weights, sums);
    return {(sums[0][0] + sums[0][1]) * scales[0], (sums[1][0] + sums[1][1]) * scales[1]};
  }

  template <int kFirstHead, int kCount>
  __device__ static void weigh(const float (&products)[kCount], const Weights& weights,
                               Sums& sums) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int head = kFirstHead + i / 4 * 2 + i % 2;
      float& sum = sums[i / 2 % 2][i % 2];
      sum = fmaf(head < L::kHeads ? fabsf(products[i]) : products[i], weights[head], sum);
    }
    // Otherwise the compiler moves this work behind the next wait.
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::pin(sums[i / 2][i % 2]);
  }

  Shared<L>& shared_;
  const sm90::Thread& thread_;
  Position<kStages> stage_;
};

}  // namespace octavo::gpu::scoring

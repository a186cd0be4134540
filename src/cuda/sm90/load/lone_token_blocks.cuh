// How the scale warp quantises a lone token that has a scale for each stage. Every block
// does so for itself, which is quicker than to wait for a kernel that does it once. With two
// tokens, one warp no longer keeps up with the weights.
//
// A *team* of eight lanes takes the values for one stage, so a *pass* of the warp fills four. The
// arithmetic is the quantiser's own, and gives its bits.
#pragma once

#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/quant/block.cuh"
#include "cuda/sm90/load/scales.cuh"
#include "cuda/swizzle.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class LoneTokenLoader {
  static_assert(T::kChannels == T::kChannelsPerScale && T::kStepsPerStage == 1);

 public:
  __device__ LoneTokenLoader(const DenseParams& params, const Thread& thread)
      : params_(params),
        pipeline_(params.ring, thread),
        member_(thread.lane % kTeamLanes),
        team_(thread.lane / kTeamLanes) {
    advance(team_);
  }

  __device__ static std::uint32_t unit(std::uint32_t word) { return ScaleLoader<T>::unit(word); }

  /// Waits for the preceding kernel, and meanwhile draws the first weight scales into L2.
  __device__ void start(const plan::Tile& tile) {
    weight_scales_ = scale_row(params_.scales, tile, tile.first_channel);
    ptx::prefetch_to_l2(weight_scale(min(tile.first_block + 8 * member_, tile.end_block - 1)));
    ptx::wait_for_prior_grid();
  }

  __device__ void load(const plan::Tile& tile) {
    if (params_.lone_token.dtype == DType::bf16) return load_as<__nv_bfloat16>(tile);
    load_as<__half>(tile);
  }

 private:
  static constexpr int kTeamLanes = T::kDepth / kChunkBytes;
  static constexpr int kTeams = kQuantizedStagesPerPass;
  static_assert(kTeams * kTeamLanes == kWarpSize);

  /// A lane's part of a pass.
  template <class Value>
  struct Fetched {
    Pack<Value, kChunkBytes> values;
    float weight_scale;
  };

  __device__ void advance(int stages) {
    for (; stages > 0; --stages) pipeline_.advance();
  }

  __device__ const float* weight_scale(int block) const {
    return weight_scales_ + block * params_.scales.weights.col_stride;
  }

  /// A lane beyond an edge repeats the last values, as a branch would make it wait for the loads.
  /// Past the end of K they leave amax alone, and meet weights of zero.
  template <class Value>
  __device__ Fetched<Value> fetch(const plan::Tile& tile, int block) const {
    block = min(block, tile.end_block - 1);
    const int last_col = static_cast<int>(params_.lone_token.cols) - kChunkBytes;
    const int col = min(block * T::kDepth + member_ * kChunkBytes, last_col);
    return {*reinterpret_cast<const Pack<Value, kChunkBytes>*>(
                element<Value>(params_.lone_token, 0, 0) + col),
            *weight_scale(block)};
  }

  template <class Value>
  __device__ void load_as(const plan::Tile& tile) {
    Fetched<Value> next = fetch<Value>(tile, tile.first_block + team_);
#pragma unroll 1
    for (int first = tile.first_block; first < tile.end_block; first += kTeams, advance(kTeams)) {
      const auto run = convert_run<float>(next.values);
      const float weight_scale = next.weight_scale;
      next = fetch<Value>(tile, first + kTeams + team_);
      const float scale = block_scale(max_across_lanes(max_magnitude(0, run), kTeamLanes), {});
      const auto codes = Encoder(scale).encode(run);
      if (first + team_ < tile.end_block) deliver(codes, scale, weight_scale);
    }
  }

  __device__ void deliver(const Codes<kChunkBytes>& codes, float scale, float weight_scale) const {
    pipeline_.wait_until_empty();
    store_codes(reinterpret_cast<Fp8::Code*>(pipeline_.tokens() + place_of(0, member_)), codes);
    if (member_ == 0) {
      *pipeline_.token_scale(0, 0) = scale;
      *pipeline_.channel_scales(0) = weight_scale;
    }
    ptx::arrive(pipeline_.full(), kTeams);  // The barrier expects a whole warp.
  }

  const DenseParams& params_;
  Pipeline<T> pipeline_;  ///< At this team's own stage.
  int member_;
  int team_;
  const float* weight_scales_ = nullptr;
};

}  // namespace octavo::gpu::sm90

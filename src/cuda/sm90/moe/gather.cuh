// The warps that gather a group's tokens into the stages, swizzled as TMA would leave them. They
// also bring the scales, and with the first stage the factors.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/moe/shared.cuh"
#include "cuda/swizzle.cuh"
#include "cuda/warp.cuh"

namespace octavo::gpu::tiled {

template <class T>
class Gatherer {
 public:
  __device__ Gatherer(const Params& params, Ring& ring) : params_(params), ring_(ring) {}

  __device__ __forceinline__ void load(const Assignment& job, JobFactors& factors) {
    const Product& product = params_.product_of(job);
    const int rows = WarpLanes::from(0, job.rows.rows);
    const int gathered_rows = WarpLanes::from(0, job.loader == Loader::gatherers ? rows : 0);
    load_factors(product, job, factors);
    find_sources(job);
#pragma unroll 1
    for (int stage = 0; stage < product.stages; ++stage, ring_.advance()) {
      ring_.wait_until_empty();
      load_codes(product.tokens.codes, stage, gathered_rows);
      if constexpr (T::kPromotes) {
        load_token_scales(product, stage, rows);
        if (product.streams_scales) load_weight_scales(product, stage, job);
      }
      ptx::arrive_after_words(ring_.full());
    }
  }

 private:
  /// A *team* of so many lanes copies a row, and the teams take the rows in turn.
  static constexpr int kRowLanes = kBankBytes / kChunkBytes;
  static constexpr int kTeams = kGatherThreads / kRowLanes;
  static constexpr int kOwnRows = ceil_div(T::kMostTokens, kGatherThreads);

  __device__ static int index() { return static_cast<int>(threadIdx.x % kGatherThreads); }

  /// A team's rows are dealt to its lanes, which look up their sources and bring their scales.
  __device__ static int own_row(int i) {
    return i * kGatherThreads + index() % kRowLanes * kTeams + index() / kRowLanes;
  }

  __device__ static const float* scale_of(const Product& product, const Assignment& job, int row,
                                          int stage) {
    return element<float>(product.scales,
                          product.block_rows.quotient(product.nearest_channel(job.part, row)),
                          product.stages_per_scale.quotient(stage)) +
           job.rows.expert * product.scale_stride;
  }

  __device__ __forceinline__ void load_factors(const Product& product, const Assignment& job,
                                               JobFactors& factors) const {
    const Row* rows = params_.workspace.rows + job.rows.first_row;
#pragma unroll 1
    for (int row = index(); row < job.rows.rows; row += kGatherThreads) {
      ptx::load_two_words(&factors.rows[row],
                          job.kind == Job::Kind::down ? &rows[row].choice : &rows[row].token);
    }
    if (!product.streams_scales) {
#pragma unroll
      for (int first = 0; first < kChannels; first += kGatherThreads) {
        const int row = first + index();
        ptx::load_word(&factors.channel_scales[row], scale_of(product, job, row, 0));
      }
    }
    if (product.bias.data != nullptr && index() < kStrips) {
      const int channel = product.nearest_channel(job.part, index() * kWarpRows);
      ptx::prefetch_to_l2(address_of(product.bias, job.rows.expert, channel));
    }
  }

  /// The last row fills the tile's width. Its repeats' sums are never stored.
  __device__ __forceinline__ void find_sources(const Assignment& job) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      const int row = job.rows.first_row + min(own_row(i), job.rows.rows - 1);
      sources_[i] = job.kind == Job::Kind::down ? row : params_.workspace.rows[row].token.index;
    }
  }

  /// Each 128 bytes along K have a panel of their own. Past the end of K they are zeros.
  __device__ __forceinline__ void load_codes(const ConstMatrix& codes, int stage, int rows) const {
    const int first = stage * kDepth * T::kTokenBytes + index() % kRowLanes * kChunkBytes;
    const int left = static_cast<int>(codes.cols) * T::kTokenBytes - first;
    const auto* column = static_cast<const std::byte*>(codes.data) + first;
    const auto pitch = static_cast<unsigned>(codes.row_stride) * T::kTokenBytes;
    const int panel = params_.stage.tokens * kBankBytes;
    const std::uint32_t to = ring_.tokens() + place_of(index() / kRowLanes, index() % kRowLanes);
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (i * kGatherThreads >= rows) return;
      unsigned sources[kRowLanes];
#pragma unroll
      for (int lane = 0; lane < kRowLanes; ++lane) {
        sources[lane] = __shfl_sync(kAllLanes, sources_[i], lane, kRowLanes);
      }
#pragma unroll
      for (int lane = 0; lane < kRowLanes; ++lane) {
        const int row = i * kGatherThreads + lane * kTeams;
        if (row >= T::kMostTokens || (row % kTokenStep == 0 && row >= rows)) return;
#pragma unroll
        for (int j = 0; j < T::kTokenBytes; ++j) {
          ptx::load_chunk(to + row * kBankBytes + j * panel,
                          column + std::uint64_t{sources[lane]} * pitch + j * kBankBytes,
                          left > j * kBankBytes ? kChunkBytes : 0);
        }
      }
    }
  }

  __device__ __forceinline__ void load_token_scales(const Product& product, int stage,
                                                    int rows) const {
    const ConstMatrix& scales = product.tokens.scales;
    const float* column = element<float>(scales, 0, product.stages_per_token_scale.quotient(stage));
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (own_row(i) >= rows) return;
      ptx::load_word(ring_.token_scale(own_row(i)), column + sources_[i] * scales.row_stride);
    }
  }

  __device__ __forceinline__ void load_weight_scales(const Product& product, int stage,
                                                     const Assignment& job) const {
    if (index() >= kStrips) return;
    ptx::load_word(ring_.weight_scales() + 4 * index(),
                   scale_of(product, job, index() * kWarpRows, stage));
  }

  const Params& params_;
  Ring& ring_;
  unsigned sources_[kOwnRows] = {};
};

}  // namespace octavo::gpu::tiled

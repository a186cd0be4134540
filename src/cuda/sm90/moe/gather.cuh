// The warps that gather a group's tokens into the stages, swizzled as TMA would leave them. They
// also bring the scales, and with the first stage the factors.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/moe/shared.cuh"
#include "cuda/swizzle.cuh"

namespace octavo::gpu::tiled {

template <class T>
class Gatherer {
 public:
  __device__ Gatherer(const Params& params, const Thread& thread, Ring& ring)
      : params_(params), ring_(ring), sources_(Shared::of(params, thread).sources) {}

  __device__ __forceinline__ void load(const Assignment& job, JobFactors& factors) {
    const Product& product = params_.product_of(job);
    load_factors(product, job, factors);
    meet();  // The other warp has read the last job's sources.
    find_sources(job);
    meet();
#pragma unroll 1
    for (int stage = 0; stage < product.stages; ++stage, ring_.advance()) {
      ring_.wait_until_empty();
      load_codes(product.tokens.codes, stage, job.rows.rows);
      if constexpr (T::kPromotes) {
        load_token_scales(product, stage, job.rows.rows);
        if (product.streams_scales) load_weight_scales(product, stage, job);
      }
      ptx::arrive_after_words(ring_.full());
    }
  }

 private:
  static constexpr int kBarrier = 2;  ///< The consumers have the one before.
  static constexpr int kRowLanes = kBankBytes / kChunkBytes;

  __device__ static int index() { return static_cast<int>(threadIdx.x % kGatherThreads); }
  __device__ static void meet() { __barrier_sync_count(kBarrier, kGatherThreads); }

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
#pragma unroll 1
    for (int row = index(); row < kChannels && !product.streams_scales; row += kGatherThreads) {
      ptx::load_word(&factors.channel_scales[row], scale_of(product, job, row, 0));
    }
    if (product.bias.data != nullptr && index() < kStrips) {
      const int channel = product.nearest_channel(job.part, index() * kWarpRows);
      ptx::prefetch_to_l2(address_of(product.bias, job.rows.expert, channel));
    }
  }

  /// The last row fills the tile's width. Its repeats' sums are never stored.
  __device__ __forceinline__ void find_sources(const Assignment& job) const {
#pragma unroll
    for (int first = 0; first < T::kMostTokens; first += kGatherThreads) {
      const int row = job.rows.first_row + min(first + index(), job.rows.rows - 1);
      sources_[first + index()] =
          job.kind == Job::Kind::down ? row : params_.workspace.rows[row].token.index;
    }
  }

  /// Each 128 bytes along K have a panel of their own. Past the end of K they are zeros.
  __device__ __forceinline__ void load_codes(const ConstMatrix& codes, int stage, int rows) const {
    constexpr int kRowsApart = kGatherThreads / kRowLanes;
    const int first = stage * kDepth * T::kTokenBytes + index() % kRowLanes * kChunkBytes;
    const int left = static_cast<int>(codes.cols) * T::kTokenBytes - first;
    const auto* column = static_cast<const std::byte*>(codes.data) + first;
    const auto pitch = static_cast<unsigned>(codes.row_stride) * T::kTokenBytes;
    const int panel = params_.stage.tokens * kBankBytes;
    const std::uint16_t* sources = sources_ + index() / kRowLanes;
    std::uint32_t to = ring_.tokens() + place_of(index() / kRowLanes, index() % kRowLanes);
#pragma unroll 1
    for (; rows > 0; rows -= kTokenStep, sources += kTokenStep, to += kTokenStep * kBankBytes) {
      const unsigned own[] = {sources[0], sources[kRowsApart]};
#pragma unroll
      for (int i = 0; i < kTokenStep / kRowsApart; ++i) {
#pragma unroll
        for (int j = 0; j < T::kTokenBytes; ++j) {
          ptx::load_chunk(to + i * kRowsApart * kBankBytes + j * panel,
                          column + std::uint64_t{own[i]} * pitch + j * kBankBytes,
                          left > j * kBankBytes ? kChunkBytes : 0);
        }
      }
    }
  }

  __device__ __forceinline__ void load_token_scales(const Product& product, int stage,
                                                    int rows) const {
    const ConstMatrix& scales = product.tokens.scales;
    const float* column = element<float>(scales, 0, product.stages_per_token_scale.quotient(stage));
#pragma unroll 1
    for (int row = index(); row < rows; row += kGatherThreads) {
      ptx::load_word(ring_.token_scales() + 4 * row, column + sources_[row] * scales.row_stride);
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
  std::uint16_t* sources_;
};

}  // namespace octavo::gpu::tiled

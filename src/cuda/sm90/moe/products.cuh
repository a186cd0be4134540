// Down's weighted products, on their way from the tile that makes them to the job that adds them.
//
// Nothing else reads them, so a tile's row keeps its channels in the order in which the consumers
// hold them: each lane's four lie together. They then need no pass through shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/moe/expert.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/quant/paired_run.cuh"
#include "cuda/sm90/moe/factors.cuh"
#include "cuda/warp.cuh"

namespace octavo::gpu::tiled {

/// Calls `visit` with the buffer for a slab, which has a row for each choice of each tile.
__device__ __forceinline__ void with_products(const Params& params, int slab, auto visit) {
  const Matrix& products = params.workspace.products;
  const std::int64_t first =
      std::int64_t{slab % kSlabBuffers * params.jobs.slab_tiles} * params.rows.value() * kChannels;
  if (products.dtype == DType::bf16)
    return visit(static_cast<__nv_bfloat16*>(products.data) + first);
  visit(static_cast<float*>(products.data) + first);
}

template <class T, class Value>
__device__ __forceinline__ void store_products(const Params& params, const Assignment& job,
                                               const Factors& factors, const Thread& thread,
                                               const Sums<T>& sums, Value* slab) {
  const int tile = job.part - job.slab * params.jobs.slab_tiles;
  Value* rows = slab + std::int64_t{tile} * params.rows.value() * kChannels;
  auto* own = reinterpret_cast<Pack<Value, kLaneChannels>*>(rows) + thread.warp * 8 + thread.row();
  const int count = job.rows.rows;
#pragma unroll
  for (int first = 0; first < T::kMostTokens; first += kTokenStep) {
    if (first >= count) break;
#pragma unroll
    for (int i = 0; i < kTokenStep / 4; ++i) {
      const int token = first + i / 2 * 8 + i % 2;
      const RowFactor row = factors.of_row(token);
      Pack<float, kLaneChannels> products;
#pragma unroll
      for (int j = 0; j < kLaneChannels; ++j) {
        const float sum = sums[j / 2][token / 8 * 4 + j % 2 * 2 + i % 2];
        products.values[j] = fmaf(sum, factors.scales[j], factors.biases[j]) * row.factor;
      }
      if (token + thread.col() < count) {
        own[row.index * (kChannels / kLaneChannels)] = convert_run<Value>(products);
      }
    }
  }
}

/// The pieces that a job combines, counted through its slab.
class Pieces {
 public:
  __device__ Pieces(const Params& params, const Job& job)
      : each_(params.combining.stage_pieces),
        first_(job.part * params.combining.job_stages * each_),
        end_(min(first_ + params.combining.job_stages * each_,
                 params.jobs.tiles_of(job.slab) * params.tokens.value())) {}

  __device__ int stages() const { return ceil_div(max(end_ - first_, 0), each_); }
  __device__ int first(int stage) const { return first_ + stage * each_; }
  __device__ int count(int stage) const { return min(end_ - first(stage), each_); }

 private:
  int each_;
  int first_;
  int end_;
};

/// For the gatherers, if some choices are not local. Those come as zeros, and cost no reads. Plain
/// loads would be far slower, as they land in what little is left of L1.
template <class Value>
__device__ __forceinline__ void load_products(const Params& params, const Assignment& job,
                                              const Thread& thread, Ring& ring, const Value* slab) {
  constexpr int kRowBytes = kChannels * sizeof(Value);
  constexpr int kWarpBytes = kWarpSize * ptx::kChunkBytes;
  constexpr int kWarpRowCount = Combining::kStageBytes / kRowBytes / (kGatherThreads / kWarpSize);
  const Pieces pieces(params, job);
  const int top_k = static_cast<int>(params.choices.ids.cols);
  const int first_own = (thread.warp - kConsumerWarps) * kWarpRowCount;
  const auto is_wanted = [&](int stage) {
    const int row = first_own + thread.lane;
    return row < pieces.count(stage) * top_k &&
           params.workspace.is_local[params.rows.remainder(pieces.first(stage) * top_k + row)];
  };
  bool next = is_wanted(0);
#pragma unroll 1
  for (int stage = 0; stage < job.stages; ++stage, ring.advance()) {
    const unsigned wanted = __ballot_sync(kAllLanes, next);
    next = is_wanted(stage + 1);
    const int own = first_own * kRowBytes + thread.lane * ptx::kChunkBytes;
    const auto* from = reinterpret_cast<const std::byte*>(slab + std::int64_t{pieces.first(stage)} *
                                                                     top_k * kChannels) +
                       own;
    ring.wait_until_empty();
#pragma unroll
    for (int bytes = 0; bytes < kWarpRowCount * kRowBytes; bytes += kWarpBytes) {
      ptx::load_chunk(ring.tokens() + own + bytes, from + bytes,
                      (wanted >> bytes / kRowBytes & 1) != 0 ? ptx::kChunkBytes : 0);
    }
    ptx::arrive_after_words(ring.full());
  }
}

/// As `load_run`. Of a pair in bf16, the compiler would take two instructions for the second.
template <int kCount, class Value>
__device__ __forceinline__ Pack<float, kCount> load_widened(const Value* first) {
  if constexpr (std::is_same_v<Value, float>) {
    return load_run<float, kCount>(first);
  } else {
    return widened(*reinterpret_cast<const PairedRun<Value, kCount>*>(first));
  }
}

/// Adds up one piece, in the order of its choices. The lane has what two consumers held, whose
/// channels are neighbours.
template <class Value>
__device__ __forceinline__ void combine_piece(const Params& params, const Value* rows, int tile,
                                              int token, int lane) {
  constexpr int kRun = 2 * kLaneChannels;
  Pack<float, kRun> sums{};
  const auto add = [&]<int kChoices> {
#pragma unroll
    for (int choice = 0; choice < kChoices; ++choice, rows += kChannels) {
      const auto run = load_widened<kRun>(rows + lane * kRun);
#pragma unroll
      for (int i = 0; i < kRun; ++i) sums.values[i] += run.values[i];
    }
  };
  // Too few warps combine to hide a load, so each has several in flight.
  int left = static_cast<int>(params.choices.ids.cols);
#pragma unroll 1
  for (; left >= 4; left -= 4) add.template operator()<4>();
#pragma unroll 1
  for (; left > 0; --left) add.template operator()<1>();

  const int first = tile * kChannels + lane / 4 * kWarpRows + lane % 4 * 2;
  const int cols = static_cast<int>(params.out.cols) - first;
  with_float_type(params.out.dtype, [&]<class Result>(Result) {
    with_result_store<Result>(params.out, token, first, [&](auto store) {
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        if (lane_channel(i) >= cols) continue;
        store(lane_channel(i), Pack<float, 2>{sums.values[i], sums.values[kLaneChannels + i]});
      }
    });
  });
}

template <class Value>
__device__ __forceinline__ void combine(const Params& params, const Assignment& job,
                                        const Thread& thread, Ring& ring, Value* slab) {
  static_assert(Combining::kStageBytes == kConsumerThreads * kBankBytes);
  const Pieces pieces(params, job);
  const int piece_values = static_cast<int>(params.choices.ids.cols) * kChannels;
  const int stages = WarpLanes::from(0, job.stages);
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage, ring.advance()) {
    ring.wait_until_landed();
    // They have been read, so L2 need not write them back.
    const int line = (thread.warp * kWarpSize + thread.lane) * (kBankBytes / sizeof(Value));
    if (line < pieces.count(stage) * piece_values) {
      ptx::discard_line(slab + std::int64_t{pieces.first(stage)} * piece_values + line);
    }
#pragma unroll 1
    for (int i = thread.warp; i < pieces.count(stage); i += kConsumerWarps) {
      const int piece = pieces.first(stage) + i;
      combine_piece(params, ptx::shared_pointer<Value>(ring.tokens()) + i * piece_values,
                    job.slab * params.jobs.slab_tiles + params.tokens.quotient(piece),
                    params.tokens.remainder(piece), thread.lane);
    }
    ptx::arrive(ring.empty());
    __syncwarp();
  }
}

}  // namespace octavo::gpu::tiled

// The loop of the quantisers whose values are computed, or go to several places.
//
// A team of threads takes each 1 x B block: a few lanes, or for a long block the whole thread
// block. A thread keeps its first run in registers, and in the usual block that is its only one. It
// computes any others twice. Values that stay unquantised are shared out in the same way.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/quant/block.cuh"
#include "numeric/integer.hpp"
#include "plan/steps.hpp"

namespace octavo::gpu {

class Teams {
 public:
  /// Twice the plain quantiser's, so that the work for each block is spread over more values.
  static constexpr int kWideRun = 16;

  /// A crew of `crew` thread blocks, of `threads` each, shares the blocks of rows like `out`'s.
  Teams(const Quantized& out, const QuantizeOptions& options, int run, int threads, int crew = 1)
      : out_(out),
        options_(options),
        cols_(static_cast<int>(out.codes.cols)),
        block_cols_(block_cols_of(out)),
        blocks_per_row_(ceil_div(cols_, block_cols_)),
        size_(size_for(out, run, threads)),
        per_member_(threads / size_.value()),
        step_rows_(blocks_per_row_.quotient(crew * per_member_)),
        step_blocks_(blocks_per_row_.remainder(crew * per_member_)) {}

  /// The thread blocks that would give every block of `out` its own team.
  static std::int64_t largest_crew(const Quantized& out, int run, int threads) {
    return ceil_div(out.codes.rows * ceil_div(out.codes.cols, block_cols_of(out)),
                    threads / size_for(out, run, threads));
  }

  /// Every thread of crew member `member` calls this. `rows` has these functions:
  ///   wanted(row)                      whether to store the row
  ///   load(row, col)                   the run of values that starts there
  ///   for_each_place(row, visit)       calls `visit` with each row of `out` that it goes to
  template <int kRun, class Rows>
  __device__ void quantize(int member, int row_count, const Rows& rows) const {
    for_each_block<kRun>(member, row_count, rows,
                         [&](auto... share) { quantize_block<kRun>(rows, share...); });
  }

  /// The same, for an `out` that may hold floats in place of codes.
  template <int kRun, class Rows>
  __device__ void quantize_or_round(int member, int row_count, const Rows& rows) const {
    if (has_codes(out_)) return quantize<kRun>(member, row_count, rows);
    for_each_block<kRun>(member, row_count, rows,
                         [&](auto... share) { round_block<kRun>(rows, share...); });
  }

 private:
  static int block_cols_of(const Quantized& out) {
    constexpr int kWithoutScales = 128;
    return has_codes(out) ? static_cast<int>(out.block.cols) : kWithoutScales;
  }

  static int size_for(const Quantized& out, int run, int threads) {
    constexpr int kMostRunsInAWarp = 2 * 32;
    const auto runs = static_cast<unsigned>(block_cols_of(out) / run);
    return runs > kMostRunsInAWarp ? threads : static_cast<int>(std::min(std::bit_ceil(runs), 32U));
  }

  /// Calls `visit(row, block, offset, width)`, where this thread's runs start at `offset`.
  template <int kRun, class Rows, class Visit>
  __device__ void for_each_block(int member, int row_count, const Rows& rows, Visit visit) const {
    const int thread = static_cast<int>(threadIdx.x);
    const int first = member * per_member_ + size_.quotient(thread);
    const int offset = size_.remainder(thread) * kRun;
    std::int64_t row = blocks_per_row_.quotient(first);
    int block = blocks_per_row_.remainder(first);
    // Teams that share a warp stay together for the shuffles.
    while (__any_sync(kAllLanes, row < row_count)) {
      const bool wanted = row < row_count && rows.wanted(static_cast<int>(row));
      if (__any_sync(kAllLanes, wanted)) {
        const int width = wanted ? min(block_cols_, cols_ - block * block_cols_) : 0;
        visit(static_cast<int>(row), block, offset, width);
      }
      const bool carries = block >= blocks_per_row_.value() - step_blocks_;
      block += step_blocks_ - (carries ? blocks_per_row_.value() : 0);
      row += step_rows_ + (carries ? 1 : 0);
    }
  }

  template <int kRun, class Rows>
  __device__ void round_block(const Rows& rows, int row, int block, unsigned offset,
                              unsigned width) const {
#pragma unroll 1
    for (unsigned i = offset; i < width; i += size_.value() * kRun) {
      const int col = block * block_cols_ + static_cast<int>(i);
      const auto values = rows.load(row, col);
      with_float_type(out_.codes.dtype, [&]<class T>(T) {
        const auto run = convert_run<T>(values);
        rows.for_each_place(row, [&](std::int64_t place) {
          store_run(run_at<T, kRun>(out_.codes, place, col), run);
        });
      });
    }
  }

  template <int kRun, class Rows>
  __device__ void quantize_block(const Rows& rows, int row, int block, unsigned offset,
                                 unsigned width) const {
    const unsigned stride = size_.value() * kRun;
    const auto col_at = [&](unsigned i) { return block * block_cols_ + static_cast<int>(i); };
    Pack<float, kRun> kept{};
    if (offset < width) kept = rows.load(row, col_at(offset));
    float amax = max_magnitude(0, kept);
#pragma unroll 1
    for (unsigned i = offset + stride; i < width; i += stride) {
      amax = max_magnitude(amax, rows.load(row, col_at(i)));
    }
    if (size_.value() > 32) {
      __syncthreads();  // Every warp has read the previous block's maxima.
      amax = max_across_threads(amax);
    } else {
      amax = max_across_lanes(amax, size_.value());
    }
    if (offset >= width) return;

    const float scale = block_scale(amax, options_);
    const Encoder encoder(scale);
    const auto store = [&](unsigned i, const Codes<kRun>& codes) {
      rows.for_each_place(row, [&](std::int64_t place) {
        store_codes(run_at<Fp8::Code, kRun>(out_.codes, place, col_at(i)), codes);
        if (i == 0) *element<float>(out_.scales, place, block) = scale;
      });
    };
    store(offset, encoder.encode(kept));
#pragma unroll 1
    for (unsigned i = offset + stride; i < width; i += stride) {
      store(i, encoder.encode(rows.load(row, col_at(i))));
    }
  }

  Quantized out_;
  QuantizeOptions options_;
  int cols_;
  int block_cols_;
  Divisor blocks_per_row_;
  Divisor size_;
  int per_member_;
  int step_rows_;  ///< From a team's block to its next.
  int step_blocks_;
};

}  // namespace octavo::gpu

// The choices, sorted by expert and cut into groups. Every block works out the same list for
// itself, which takes less time than to wait for a launch that does it once.
#pragma once

#include <cstdint>

#include "cuda/element.cuh"
#include "cuda/moe/streamed/params.hpp"
#include "cuda/warp.cuh"

namespace octavo::gpu::streamed {

struct alignas(8) Group {
  std::uint16_t expert;
  std::uint16_t first_row;
  std::uint16_t rows;
};

/// A *row* is a choice's place in the sorted order. Those of no local expert come last.
class Groups {
 public:
  /// The whole block calls this.
  __device__ void sort(const Params& params) {
    const int rows = static_cast<int>(params.choices.ids.rows) * params.top_k.value();
    const int thread = static_cast<int>(threadIdx.x);
    const int threads = static_cast<int>(blockDim.x);
    for (int choice = thread; choice < round_up(rows, 4); choice += threads) {
      const int expert = choice < rows ? params.choices.expert_of(params.top_k.quotient(choice),
                                                                  params.top_k.remainder(choice))
                                       : -1;
      keys_[choice] = (expert & kNoExpert) << 16 | choice;
    }
    // The last warps read the weights, so that both take one trip to memory.
    for (int choice = threads - 1 - thread; choice < rows; choice += threads) {
      weights_[choice] = load_float(params.choices.weights, params.top_k.quotient(choice),
                                    params.top_k.remainder(choice));
    }
    __syncthreads();
    for (int choice = thread; choice < rows; choice += threads) place(params, choice, rows);
    __syncthreads();
    if (thread < kWarpSize) cut(rows, params.group_rows);
    __syncthreads();
  }

  __device__ int count() const { return count_; }
  __device__ int local_rows() const { return local_rows_; }
  __device__ Group operator[](int group) const { return groups_[group]; }

  __device__ int row_of(int choice) const { return rows_[choice]; }
  __device__ int group_of(int row) const { return owners_[row]; }
  __device__ int token_of(int row) const { return tokens_[row]; }
  __device__ float weight_of(int row) const { return row_weights_[row]; }

 private:
  static constexpr std::uint32_t kNoExpert = 0x7FFF;

  /// Keys differ, so the number of smaller ones is a row of its own.
  __device__ void place(const Params& params, int choice, int rows) {
    const std::uint32_t key = keys_[choice];
    std::uint32_t row = 0;
#pragma unroll 4
    for (int first = 0; first < rows; first += 4) {
      const auto others = *reinterpret_cast<const Pack<std::uint32_t, 4>*>(keys_ + first);
#pragma unroll
      for (const std::uint32_t other : others.values) row += (other - key) >> 31;
    }
    rows_[choice] = row;
    experts_[row] = key >> 16;
    tokens_[row] = params.top_k.quotient(choice);
    row_weights_[row] = weights_[choice];
  }

  /// One warp calls this.
  __device__ void cut(int rows, const Divisor& group_rows) {
    const int lane = static_cast<int>(threadIdx.x);
    const int later = kWarpSize - 1 - lane;
    const auto expert_at = [&](int row) {
      return row >= 0 && row < rows ? experts_[row] : kNoExpert;
    };
    int count = 0;
    int local_rows = 0;
    int start = 0;  // The expert's first row.
    for (int row = lane; row - lane < rows; row += kWarpSize) {
      const auto expert = static_cast<std::uint16_t>(expert_at(row));
      const bool is_local = expert != kNoExpert;
      const unsigned starts = WarpLanes::ballot(expert != expert_at(row - 1)) << later;
      const int carried = __shfl_sync(kAllLanes, start, kWarpSize - 1);
      start = starts != 0 ? row - __clz(static_cast<int>(starts)) : carried;
      const int place = group_rows.remainder(row - start);
      const unsigned firsts = WarpLanes::ballot(is_local && place == 0);
      const int group = count + __popc(firsts << later) - 1;
      if (is_local) owners_[row] = group;
      if (is_local && (place + 1 == group_rows.value() || expert != expert_at(row + 1))) {
        groups_[group] = {expert, static_cast<std::uint16_t>(row - place),
                          static_cast<std::uint16_t>(place + 1)};
      }
      count += __popc(firsts);
      local_rows += __popc(WarpLanes::ballot(is_local));
    }
    if (lane == 0) {
      local_rows_ = local_rows;
      count_ = count;
    }
  }

  alignas(16) std::uint32_t keys_[kMostRows];
  float weights_[kMostRows];
  float row_weights_[kMostRows];
  std::uint16_t rows_[kMostRows];
  std::uint16_t experts_[kMostRows];
  std::uint16_t tokens_[kMostRows];
  std::uint16_t owners_[kMostRows];
  Group groups_[kMostRows];
  int local_rows_;
  int count_;
};

static_assert(sizeof(Groups) <= kGroupsBytes);

}  // namespace octavo::gpu::streamed

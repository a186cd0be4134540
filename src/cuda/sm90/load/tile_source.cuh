// Where one operand of a tile comes from, and the TMA copies that bring it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/pipeline/tiling.cuh"

namespace octavo::gpu::sm90 {

/// This block's part in loading one operand of a tile that is `kRows` tall. The other parameters
/// are those of its `Lines`.
template <int kRows, int kLineRows, int kLineCols, int kRowBytes, int kCopies,
          bool kRecords = false>
class TileSource {
 public:
  /// A tile beyond the edge, which only completes a pair, loads the last real one again.
  __device__ TileSource(const Operand& operand, int first_row, int matrix, bool read_once)
      : whole_(first_row < operand.whole_below),
        multicast_(operand.multicast && whole_),
        own_row_(multicast_ ? static_cast<int>(blockIdx.x % 2) * (kRows / 2) : 0),
        first_row_(whole_ ? first_row + own_row_ : operand.last_start),
        matrix_(matrix),
        group_bytes_(kRecords ? operand.group_bytes : 0),
        bytes_((whole_ ? kRows : operand.last_rows) *
               (kRowBytes * kCopies + group_bytes_ / kLineRows)),
        map_(whole_ ? &operand.whole : &operand.last),
        policy_(ptx::cache_policy(read_once)) {}

  __device__ bool multicast() const { return multicast_; }

  /// What arrives in each stage, the peer's half included.
  __device__ int bytes() const { return bytes_; }

  __device__ void prefetch_map() const { ptx::prefetch_map(map_); }
  __device__ void prefetch(int block) const {
    static_assert(kCopies == 1);
    ptx::prefetch_box_to_l2(box(block));
  }

  template <bool kMulticast>
  __device__ void load(std::byte* stage, int block, ptx::Barrier* barrier) const {
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy, stage += kRows * kRowBytes) {
      const ptx::BoxAt from = box(block * kCopies + copy);
      if constexpr (kMulticast) {
        ptx::load_box_for_pair(stage + own_row_ * kRowBytes, from, barrier, policy_);
      } else {
        ptx::load_box(stage, from, barrier, policy_);
      }
    }
  }

 private:
  __device__ ptx::BoxAt box(int copy) const {
    // The copies of a record's two halves overlap in its scales.
    constexpr unsigned kCopiesPerRecord = kRecords ? records::kCols / 2 / kRowBytes : 1;
    const unsigned skipped = copy / kCopiesPerRecord * group_bytes_ / kPackedElementBytes;
    return {map_, static_cast<int>(static_cast<unsigned>(first_row_) / kLineRows),
            copy * kLineCols + static_cast<int>(skipped), matrix_};
  }

  bool whole_;
  bool multicast_;
  int own_row_;
  int first_row_;
  int matrix_;
  int group_bytes_;
  int bytes_;
  const CUtensorMap* map_;
  std::uint64_t policy_;
};

template <class T>
using TokenSource = TileSource<T::kTokens, T::kTokenLines.rows, T::kTokenLines.cols,
                               T::kTokenLines.row_bytes, T::kTokenLines.copies>;

template <class T>
using WeightSource = TileSource<T::kChannels, T::kWeightLines.rows, T::kWeightLines.cols,
                                T::kWeightLines.row_bytes, T::kWeightLines.copies, T::kHasRecords>;

/// Stands in for an operand that TMA does not bring.
struct NoSource {
  __device__ NoSource(const Operand& /*operand*/, int /*first_row*/, int /*matrix*/,
                      bool /*read_once*/) {}

  // NOLINTBEGIN(readability-convert-member-functions-to-static)
  __device__ bool multicast() const { return false; }
  __device__ int bytes() const { return 0; }
  // NOLINTEND(readability-convert-member-functions-to-static)
  __device__ void prefetch_map() const {}

  template <bool kMulticast>
  __device__ void load(auto... /*arguments*/) const {}
};

}  // namespace octavo::gpu::sm90

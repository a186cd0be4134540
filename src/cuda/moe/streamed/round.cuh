// The units that a block works on at once, and where their sums meet in shared memory.
#pragma once

#include "cuda/moe/streamed/groups.cuh"

namespace octavo::gpu::streamed {

/// Items are listed by strip, and then by group. So each block has its share of the large groups.
struct Item {
  int strip;  ///< Of the product's output.
  int group;
  int half;     ///< 1 for up's item, which follows the gate's.
  int sum_row;  ///< Where warp 0 would leave its sums. Each later warp's are a group further on.
};

class Round {
 public:
  /// The block's first.
  __device__ Round(const Params& params, const Product& product, const Groups& groups)
      : params_(params), product_(product), groups_(groups) {
    const int units = product.strips * (product.is_down ? 1 : groups.count());
    // Blocks start in order, as those of the last launch end. So the last get the smaller shares.
    const int block = static_cast<int>(blockIdx.x);
    const int each = params.blocks.quotient(units);
    const int larger = params.blocks.remainder(units);
    first_unit_ = block * each + min(block, larger);
    end_unit_ = first_unit_ + each + (block < larger ? 1 : 0);
  }

  __device__ int first_unit() const { return first_unit_; }
  __device__ int units() const { return min(end_unit_ - first_unit_, product_.round_units); }
  __device__ bool is_last() const { return first_unit_ + units() == end_unit_; }
  __device__ void advance() { first_unit_ += units(); }

  __device__ Deal deal() const {
    return {(units() * unit_pairs()) << log_halves(), product_.steps.value(), params_.warps};
  }

  /// By its number within the round.
  __device__ Item item(int number) const {
    const unsigned pair = first_unit_ * unit_pairs() + (number >> log_halves());
    return item(static_cast<int>(pair / groups_.count()), static_cast<int>(pair % groups_.count()),
                number & log_halves());
  }

  __device__ Item item(int strip, int group, int half) const {
    const Group rows = groups_[group];
    const int before = strip * groups_.local_rows() + rows.first_row - first_row(0);
    return {strip, group, half, (before << log_halves()) + half * rows.rows};
  }

  __device__ int number_of(const Item& item) const {
    const int pair = item.strip * groups_.count() + item.group - first_unit_ * unit_pairs();
    return (pair << log_halves()) + item.half;
  }

  /// The item after one whose group has so many rows.
  __device__ Item after(Item item, int rows) const {
    item.sum_row += rows;
    item.half ^= log_halves();
    if (item.half == 0 && ++item.group == groups_.count()) {
      item.group = 0;
      ++item.strip;
    }
    return item;
  }

  /// Where one of the round's units starts, if all rows are counted again for each strip.
  __device__ int first_row(int unit) const {
    const unsigned pair = first_unit_ + unit;
    if (product_.is_down) return static_cast<int>(pair) * groups_.local_rows();
    return static_cast<int>(pair / groups_.count()) * groups_.local_rows() +
           groups_[static_cast<int>(pair % groups_.count())].first_row;
  }

  __device__ unsigned first_channel(const Item& item) const {
    const bool is_interleaved =
        log_halves() > 0 && params_.gate.layout == Gate::Layout::interleaved;
    return (is_interleaved ? 2 * item.strip + item.half
                           : item.strip + item.half * product_.strips) *
           kStripRows;
  }

  /// Where a warp's sums for one of the item's rows are, in floats.
  __device__ int place(const Item& item, int warp, int row) const {
    return (item.sum_row + warp * params_.group_rows.value() + row) * kStripRows;
  }

 private:
  /// A *pair* is a strip and a group. It has one item, or two halves.
  __device__ int unit_pairs() const { return product_.is_down ? groups_.count() : 1; }
  __device__ int log_halves() const { return product_.log_halves; }

  const Params& params_;
  const Product& product_;
  const Groups& groups_;
  int first_unit_;
  int end_unit_;
};

}  // namespace octavo::gpu::streamed

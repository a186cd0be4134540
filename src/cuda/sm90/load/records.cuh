// How a lane finds its codes and scales among the records in a stage.
#pragma once

#include <cstdint>

#include "cuda/sm90/pipeline/pipeline.cuh"
#include "cuda/warp.cuh"
#include "format/records.hpp"

namespace octavo::gpu::sm90 {

/// Each warp has one record. A shallow stage holds one of its halves, which the scales follow if it
/// is the first and precede if it is the second.
template <class T>
class RecordReader {
 public:
  static constexpr bool kHasBothHalves = T::kDepth == records::kCols;

  /// `lane` is the one whose codes are wanted.
  __device__ RecordReader(const records::Layout& layout, const Thread& thread, int lane)
      : group_bytes_(layout.group_bytes),
        record_(thread.warp_row<T>() / records::kRows *
                (records::kRows * T::kDepth / 2 + group_bytes_)),
        lane_(kept(record_ + lane * records::kLaneBytes)) {}

  /// The two channels' words for each of the half's steps.
  __device__ Pack<std::uint32_t, 4> codes(const Pipeline<T>& stage, int half,
                                          int lanes_on = 0) const {
    const int skipped = half * (group_bytes_ + (kHasBothHalves ? records::kHalfBytes : 0));
    return *ptx::shared_pointer<Pack<std::uint32_t, 4>>(
        ptx::shared_address(stage.weights()) + skipped + lane_ + lanes_on * records::kLaneBytes);
  }

  __device__ const std::uint8_t* groups(const Pipeline<T>& stage, int half) const {
    const int skipped = kHasBothHalves || half == 0 ? records::kHalfBytes : 0;
    return ptx::shared_pointer<std::uint8_t>(ptx::shared_address(stage.weights()) + record_ +
                                             skipped);
  }

 private:
  int group_bytes_;
  int record_;
  std::uint32_t lane_;
};

}  // namespace octavo::gpu::sm90

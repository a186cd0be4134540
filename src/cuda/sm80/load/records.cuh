// Weights in records, from global memory through a stage to their thread.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/async_load.cuh"
#include "cuda/sm80/load/rows.cuh"
#include "format/records.hpp"

namespace octavo::gpu::sm80 {

/// A lane's share of half a record: its pair's words for one step, and then for the next.
using LaneCodes = Pack<std::uint32_t, 4>;

/// A warp's part of a stage holds a record for each half of its channels, as it lies in memory.
class RecordLoader {
 public:
  __device__ RecordLoader(const Inputs& inputs, const plan::Tile& tile, const ThreadCoords& thread)
      : layout_(inputs.records), offset_(kept(thread.lane * kChunkBytes)) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      // Past the edge it is the last row of records again, whose results are not stored.
      const int row = min(thread.first_channel(tile) / records::kRows + half,
                          static_cast<int>(inputs.weights.rows) - 1);
      sources_[half] = kept(weight_row(inputs, tile, row) + offset_);
    }
  }

  /// Records are padded, so every block is whole.
  __device__ void load(std::uint32_t part, int block) const {
    const std::uint32_t bytes = layout_.bytes();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const std::byte* source = ptx::step(sources_[half], block * bytes);
      const std::uint32_t place = record(part, half) + offset_;
#pragma unroll
      for (int along = 0; along < kMostBytes; along += kWarpSize * kChunkBytes) {
        if (along < 2 * records::kHalfBytes || along + offset_ < bytes) {
          ptx::load_chunk(place + along, source + along);
        }
      }
    }
  }

  /// The codes that meet this segment of the tokens.
  __device__ LaneCodes codes(std::uint32_t part, int half, int segment) const {
    return shared_at<LaneCodes>(record(part, half) + offset_ + layout_.word_at(0, 0, 2 * segment));
  }

  /// The address of the scales and zeros.
  __device__ std::uint32_t groups(std::uint32_t part, int half) const {
    return record(part, half) + records::kHalfBytes;
  }

 private:
  static_assert(records::kRows == kMmaChannels && records::kLaneBytes == kChunkBytes);
  static constexpr int kMostBytes =
      records::Layout::of(FourBitFormat::int4(16, DType::fp32, true), records::kCols).bytes();

  __device__ std::uint32_t record(std::uint32_t part, int half) const {
    return part + half * layout_.bytes();
  }

  const records::Layout& layout_;
  std::uint32_t offset_;
  const std::byte* sources_[kHalves];
};

/// Converts float scales to the tokens' type where they have landed, if they have another. Four
/// lanes would otherwise convert each at every step, and in a loop that is compiled just for that.
template <class T>
class ScaleConverter {
  using Codes = format::Codes<T::kFormat>;
  static constexpr bool kConverts =
      requires { Codes::template scales_as<T::kTokenType>(nullptr, 0, DType{}); };

 public:
  __device__ explicit ScaleConverter(const records::Layout& stored)
      : stored_(stored),
        shift_(kConverts ? kept(stored.scale_bytes() - layout().scale_bytes()) : 0) {}

  /// What the decoder meets. The compiler sees the type, and drops the decoders for others.
  __device__ records::Layout layout() const {
    records::Layout layout = stored_;
    if (kConverts) layout.scale_type = T::kTokenType;
    return layout;
  }

  /// Narrowed scales start this much later, so that the zeros still follow them.
  __device__ std::uint32_t shift() const { return shift_; }

  /// Half of the lanes take each record, from its last scales to its first.
  __device__ void convert(const RecordLoader& weights, std::uint32_t part, int lane) const {
    if constexpr (kConverts) {
      if (stored_.scale_type == T::kTokenType) return;
      constexpr int kLanes = kWarpSize / kHalves;
      const std::uint32_t groups = weights.groups(part, lane / kLanes);
#pragma unroll 1
      for (int end = records::kPairs * stored_.groups(); end > 0; end -= kLanes) {
        const int index = end - 1 - lane % kLanes;
        const std::uint32_t pair = Codes::template scales_as<T::kTokenType>(
            ptx::shared_pointer<std::uint8_t>(groups), max(index, 0), stored_.scale_type);
        __syncwarp();  // No lane still reads what this overwrites.
        if (index >= 0) shared_at<std::uint32_t>(groups + shift_ + 4 * index) = pair;
      }
      __syncwarp();  // Every lane sees them.
    }
  }

 private:
  const records::Layout& stored_;
  std::uint32_t shift_;
};

}  // namespace octavo::gpu::sm80

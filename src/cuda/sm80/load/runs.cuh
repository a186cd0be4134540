// Weights that are to be decoded to 16 bits, from global memory through a stage to their thread,
// and the tokens that they meet.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/async_load.cuh"
#include "cuda/quad.cuh"
#include "cuda/sm80/decode/decoder.hpp"
#include "cuda/sm80/load/rows.cuh"

namespace octavo::gpu::sm80 {

/// A thread takes one run from each of four neighbouring channels, and the four lanes that share
/// those channels cover a segment's depth. Each thread reads only what it loaded itself, so the
/// stage needs no swizzle. Channels past the last keep stale codes, whose results are not stored.
template <class T>
class RunLoader {
 public:
  __device__ RunLoader(const Inputs& inputs, const plan::Tile& tile, const ThreadCoords& thread)
      : codes_(inputs.weights), offset_(kept(thread.lane * kChunkBytes)) {
    const int channel = thread.first_channel(tile) + 4 * thread.row();
    source_ = kept(weight_row(inputs, tile, channel) + first_byte());
    channels_left_ = inputs.scales.channels - channel;
  }

  template <bool kWhole>
  __device__ void load(std::uint32_t part, int block, bool enabled = true) const {
    const int channels_left = enabled ? channels_left_ : 0;
    const std::byte* source = source_ + block * T::kSegments * kRowBytes;
#pragma unroll
    for (int i = 0; i < 4; ++i, source = ptx::step(source, codes_.row_stride)) {
      if (i >= channels_left) continue;
#pragma unroll
      for (int segment = 0; segment < T::kSegments; ++segment) {
        const std::uint32_t to = place(part, i, segment);
        const std::byte* from = source + segment * kRowBytes;
        if constexpr (kWhole) {
          ptx::load_chunk_and_line(to, from);  // A segment takes half of each line.
        } else {
          const int byte = (block * T::kSegments + segment) * kRowBytes + first_byte();
          ptx::load_chunk(to, from, bytes_in_chunk(codes_, byte));
        }
      }
    }
  }

  /// The run of the thread's channel `i`.
  __device__ Run read(std::uint32_t part, int i, int segment = 0) const {
    return shared_at<Run>(place(part, i, segment));
  }

 private:
  static constexpr int kRowBytes = T::kWeightCodeBytes / kWarpChannels / T::kSegments;
  static_assert(T::kDepth == T::kSegments * 4 * kRunValues && kRowBytes == 4 * sizeof(Run));

  __device__ int first_byte() const { return static_cast<int>(offset_ % kRowBytes); }
  __device__ std::uint32_t place(std::uint32_t part, int i, int segment) const {
    return part + offset_ + (4 * segment + i) * kWarpSize * kChunkBytes;
  }

  const ConstMatrix& codes_;
  std::uint32_t offset_;
  const std::byte* source_;
  int channels_left_;
};

using TokenChunk = Pack<std::uint32_t, 4>;

/// A run of tokens is two chunks. Two rows' lanes read together, so with the swizzle one row's take
/// the even chunks' banks and the other's the odd.
class TokenRunReader {
 public:
  __device__ explicit TokenRunReader(const ThreadCoords& thread)
      : place_(place_of(thread.row(), 2 * (thread.lane % 4))) {}

  __device__ TokenChunk read(std::uint32_t part, int fragment, int chunk) const {
    return shared_at<TokenChunk>(moved(part + place_, fragment * kMmaTokens, chunk));
  }

 private:
  std::uint32_t place_;
};

}  // namespace octavo::gpu::sm80

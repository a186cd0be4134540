// Decodes 8-bit codes in plain rows to the tokens' 16-bit type, times their scales if those change
// along K. Little of this work hides behind the tensor cores', so every instruction shows.
#pragma once

#include <cstdint>

#include "cuda/sm90/load/scales.cuh"
#include "cuda/sm90/mainloop/decoding.cuh"
#include "cuda/swizzle.cuh"
#include "cuda/warp.cuh"

namespace octavo::gpu::sm90 {

template <class T, bool kScales>
class ByteDecoder {
 public:
  static constexpr int kMmasPerPart = 2;
  static_assert(T::kKPerScale == kMmasPerPart * kChunkBytes, "A part is a step.");

  __device__ ByteDecoder(const Params& params, const plan::Tile& tile, const Thread& thread) {
    const int row = thread.warp_row<T>() + thread.row();
    // TMA XORs the index of each 128 bytes into that of the chunk.
    const int swizzle = row * T::kDepth / kBankBytes % (T::kDepth / kChunkBytes);
    const int first_part = thread.slice<T>() * (T::kStepsPerStage / T::kSlices);
    const int first_chunk = (first_part * kMmasPerPart) ^ swizzle;
    place_ = kept(row * T::kDepth + first_chunk * kChunkBytes + thread.col());
#pragma unroll
    for (int i = 0; i < kScaleCount; ++i) {
      const int scale = (row + 8 * i) >> params.scales.log_channels_per_scale;
      scale_places_[i] = kept((first_part * T::kChannelScaleCount + scale) * 4);
    }
    if constexpr (kHasGains) choose_gains(params.scales, tile, thread);
  }

  /// A lane needs pairs of codes that are 8 apart, and no wider load holds just those.
  __device__ void read(const Pipeline<T>& stage, int part) {
    const std::uint32_t weights = ptx::shared_address(stage.weights());
    const std::uint32_t scales = ptx::shared_address(stage.channel_scales(part));
#pragma unroll
    for (int mma = 0; mma < kMmasPerPart; ++mma) {
      const std::uint32_t chunk = weights + (place_ ^ (part * kMmasPerPart + mma) * kChunkBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        codes_[mma][i] = ptx::load_halfword(chunk + i % 2 * 8 * T::kDepth + i / 2 * 8);
      }
    }
#pragma unroll
    for (int i = 0; i < kScaleCount; ++i)
      scales_[i] = *ptx::shared_pointer<float>(scales + scale_places_[i]);
  }

  __device__ void decode(DecodedWeights<kMmasPerPart>& weights, int /*part*/) const {
#pragma unroll
    for (int i = 0; i < 4 * kMmasPerPart; ++i) {
      const format::CodePair codes = codes_[i / 4][i % 4];
      if constexpr (kScales) {
        const auto [first, second] = Codes::decode(codes, scales_[i % 2] * gains_[i % 2]);
        weights[i / 4][i % 4] = Pairs<T::kTokenType>::of(first, second);
      } else {
        weights[i / 4][i % 4] = Codes::template widen<T::kTokenType>(codes);
      }
    }
  }

  /// Takes the gains out again.
  __device__ void finish(Sums<T>& sums) const {
    if constexpr (kHasGains) {
      constexpr std::uint32_t kOneOver = 254U << 23;  // For the bits of a power of two.
#pragma unroll
      for (int i = 0; i < T::kCols / 2; ++i) {
        sums[0][i] *= from_bits(kOneOver - to_bits(gains_[i / 2 % 2]));
      }
    }
  }

 private:
  static constexpr bool kHasGains = T::kTokenType == DType::fp16 && kScales;
  static constexpr int kScaleCount = kScales ? 2 : 0;
  using Codes = format::Codes<T::kFormat>;

  /// Code times scale may lie outside fp16's narrow range. So each channel's scales are raised by a
  /// power of two, its *gain*, which puts the largest from 64 to 128: no code then overflows.
  /// Weights keep their precision while code times scale is at least 2^-20 of that largest scale.
  __device__ void choose_gains(const Scales& scales, const plan::Tile& tile, const Thread& thread) {
    const int first = scale_column(scales, tile.first_block * T::kStepsPerStage);
    const int last = scale_column(scales, tile.end_block * T::kStepsPerStage - 1);
    const int channel = tile.first_channel + thread.warp_row<T>() + thread.row();
    const float* rows[] = {scale_row(scales, tile, channel), scale_row(scales, tile, channel + 8)};
    float largest[2] = {};
#pragma unroll 8
    for (int column = first + thread.lane % 4; column <= last; column += 4) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        largest[i] = fmaxf(largest[i], fabsf(rows[i][column * scales.weights.col_stride]));
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      largest[i] = fmaxf(largest[i], __shfl_xor_sync(kAllLanes, largest[i], 1));
      largest[i] = fmaxf(largest[i], __shfl_xor_sync(kAllLanes, largest[i], 2));
      // The bound keeps a gain and its inverse normal numbers.
      const std::uint32_t exponent = max(to_bits(largest[i]) >> 23, 7U);
      gains_[i] = from_bits((2 * 127 + 6 - exponent) << 23);
    }
  }

  std::uint32_t place_;
  std::uint32_t scale_places_[2];  ///< For this lane's two channels.
  float gains_[2] = {1, 1};
  format::CodePair codes_[kMmasPerPart][4];
  float scales_[2] = {1, 1};
};

/// 8-bit weights by unquantised tokens.
template <class T>
struct ByteDecodingProduct {
  using ScaleLoader = sm90::ScaleLoader<T>;

  __device__ __forceinline__ static void multiply(const DenseParams& params, Pipeline<T>& pipeline,
                                                  const plan::Tile& tile, const Thread& thread,
                                                  Sums<T>& sums) {
    const auto multiply_with = [&](auto decoder) {
      multiply_decoded(pipeline, tile.blocks(), thread, decoder, sums);
      decoder.finish(sums);
    };
    if (params.ring.streams_scales) {
      multiply_with(ByteDecoder<T, true>(params, tile, thread));
    } else {
      multiply_with(ByteDecoder<T, false>(params, tile, thread));
    }
  }
};

}  // namespace octavo::gpu::sm90

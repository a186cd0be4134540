// The W4A8 mainloop for 32 tokens or more. Weights are decoded into registers, as wgmma's 64-row
// operand, and int32 sums run over the whole of K with no rescaling.
#pragma once

#include <cstdint>

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/pipeline.cuh"
#include "numeric/w4a8.hpp"

namespace octavo::gpu::sm90 {

template <class T>
using IntSums = int[T::kTokens / 2];

inline constexpr int kPacksPerHalf = kBlockK / w4a8::kPackSide / 2;

/// A lane's share of its warp's 16 channels, for each wgmma in half a stage.
using Weights = std::uint32_t[kPacksPerHalf][4];

/// The same, as it lies in the ring. Two neighbouring warps read the same 32 channels, and take a
/// nibble each.
class PackedHalf {
 public:
  template <class T>
  __device__ void read(const Pipeline<T>& stage, int half, const Seat& seat) {
    const int line = seat.warp / 2;
    const auto* first = reinterpret_cast<const uint4*>(stage.weights()) +
                        (2 * line + half) * kPacksPerHalf * kWarpSize + seat.lane;
#pragma unroll
    for (int i = 0; i < kPacksPerHalf; ++i) packs_[i] = first[i * kWarpSize];
    if (half > 0) return;
    // A word holds a lane's two channels of the low nibbles, and then its two of the high.
    const auto* pairs = static_cast<const std::uint16_t*>(stage.slot()) +
                        (line * 8 + seat.row()) * 2 + seat.warp % 2;
    scales_ = pairs[0];
    zeros_ = pairs[T::kChannels / 2];
  }

  __device__ void decode(const Seat& seat, Weights& weights) const {
    const w4a8::Decoder decoders[] = {{scales_, zeros_, 0}, {scales_, zeros_, 1}};
#pragma unroll
    for (int pack = 0; pack < kPacksPerHalf; ++pack) {
      const auto codes = bit_cast<Pack<std::uint32_t, 4>>(packs_[pack]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights[pack][i] = decoders[i % 2](codes.values[i] >> seat.warp % 2 * 4);
        ptx::pin(weights[pack][i]);  // It must be ready before the wgmmas' fence.
      }
    }
  }

 private:
  uint4 packs_[kPacksPerHalf];
  std::uint32_t scales_;
  std::uint32_t zeros_;
};

/// Returns when the half before has retired, which frees its registers for the next.
template <class T>
__device__ __forceinline__ void start_half(const Pipeline<T>& stage, int half,
                                           const Weights& weights, IntSums<T>& sums) {
  const ptx::WgmmaOperand tokens(stage.tokens());
  ptx::wgmma_begin();
#pragma unroll
  for (int i = 0; i < kPacksPerHalf; ++i) {
    ptx::wgmma_int8(sums, weights[i], tokens + (half * kPacksPerHalf + i) * ptx::kWgmmaK);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<1>();
}

/// A narrow tile reads its next half first, as its wgmmas are too short to hide that. A wide one
/// gains more by never holding them up for the next stage.
template <class T>
__device__ __forceinline__ void in_order(auto read, auto start) {
  constexpr bool kReadsFirst = T::kTokens <= 128;
  if constexpr (kReadsFirst) read();
  start();
  if constexpr (!kReadsFirst) read();
}

/// While one half of a stage is multiplied, the next is decoded.
template <class T>
__device__ __forceinline__ void multiply(Pipeline<T>& pipeline, int stages, const Seat& seat,
                                         IntSums<T>& sums) {
#pragma unroll
  for (int i = 0; i < T::kTokens / 2; ++i) {
    sums[i] = 0;
    ptx::pin(sums[i]);
  }
  PackedHalf packed;
  pipeline.wait_until_full();
  packed.read(pipeline, 0, seat);
  Pipeline<T> started = pipeline;
#pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    Weights weights;
    packed.decode(seat, weights);
    in_order<T>([&] { packed.read(pipeline, 1, seat); },
                [&] { start_half(pipeline, 0, weights, sums); });
    if (stage > 0) started.release();

    packed.decode(seat, weights);
    started = pipeline;
    pipeline.advance();
    const auto read_next_stage = [&] {
      if (stage + 1 == stages) return;
      pipeline.wait_until_full();
      packed.read(pipeline, 0, seat);
    };
    in_order<T>(read_next_stage, [&] { start_half(started, 1, weights, sums); });
  }
  ptx::wgmma_wait<0>(sums);
  started.release();
}

}  // namespace octavo::gpu::sm90

// Decodes QServe's packs for wgmma. Two neighbouring warps read the same 32 channels, and take a
// nibble each.
#pragma once

#include <cstdint>

#include "cuda/sm90/mainloop/decoding.cuh"
#include "format/qserve.hpp"

namespace octavo::gpu::sm90 {

template <class T>
class PackDecoder {
 public:
  static constexpr int kMmasPerPart = 2;

  __device__ explicit PackDecoder(const Thread& thread) : thread_(thread) {}

  __device__ void read(const Pipeline<T>& stage, int part) {
    const int line = thread_.warp / 2;
    const auto* first = reinterpret_cast<const uint4*>(stage.weights()) +
                        (line * T::kMmasPerStage + part * kMmasPerPart) * kWarpSize + thread_.lane;
#pragma unroll
    for (int i = 0; i < kMmasPerPart; ++i) packs_[i] = first[i * kWarpSize];
    if (part > 0) return;
    // A word holds a lane's two channels of the low nibbles, and then its two of the high.
    const auto* pairs = static_cast<const std::uint16_t*>(stage.slot()) +
                        (line * 8 + thread_.row()) * 2 + thread_.warp % 2;
    scales_ = pairs[0];
    zeros_ = pairs[T::kChannels / 2];
  }

  __device__ void decode(DecodedWeights<kMmasPerPart>& weights, int /*part*/) const {
    const qserve::Decoder decoders[] = {{scales_, zeros_, 0}, {scales_, zeros_, 1}};
#pragma unroll
    for (int pack = 0; pack < kMmasPerPart; ++pack) {
      const auto codes = bit_cast<Pack<std::uint32_t, 4>>(packs_[pack]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights[pack][i] = decoders[i % 2](codes.values[i] >> thread_.warp % 2 * 4);
      }
    }
  }

 private:
  const Thread& thread_;
  uint4 packs_[kMmasPerPart];
  std::uint32_t scales_ = 0;
  std::uint32_t zeros_ = 0;
};

}  // namespace octavo::gpu::sm90

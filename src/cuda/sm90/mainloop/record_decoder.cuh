// Decodes records to the tokens' 16-bit type, with their format's own decoder.
#pragma once

#include <cstdint>

#include "cuda/sm90/load/records.cuh"
#include "cuda/sm90/load/scales.cuh"
#include "cuda/sm90/mainloop/decoding.cuh"

namespace octavo::gpu::sm90 {

template <class T, class Decoder>
class RecordDecoder {
 public:
  static constexpr int kMmasPerPart = T::kShape.mmas_per_part();

  __device__ RecordDecoder(const Decoder& decoder, const records::Layout& layout,
                           const plan::Tile& tile, const Thread& thread)
      : decoder_(decoder),
        reader_(layout, thread, thread.lane),
        half_(kHasBothHalves ? thread.slice<T>() : 1 - tile.first_block % 2) {}

  __device__ void read(const Pipeline<T>& stage, int part) {
    if (!kHasBothHalves && part == 0) half_ ^= 1;
    const int half = kHasBothHalves && T::kSlices == 1 ? part * kSteps / 2 : half_;
    const int first_step = part * kSteps % 2;
    if (first_step == 0) codes_ = reader_.codes(stage, half);
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      scales_[i] = decoder_.read(reader_.groups(stage, half), 2 * half + first_step + i);
    }
  }

  __device__ void decode(DecodedWeights<kMmasPerPart>& weights, int part) const {
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const std::uint32_t* words = codes_.values + 2 * (part * kSteps % 2 + i);
      records::StepOperands operands;
      Decoder::decode(words[0], words[1], scales_[i], operands);
#pragma unroll
      for (int j = 0; j < 8; ++j) weights[2 * i + j / 4][j % 4] = operands[j / 4][j % 4];
    }
  }

 private:
  static constexpr bool kHasBothHalves = RecordReader<T>::kHasBothHalves;
  static constexpr int kSteps = kMmasPerPart / 2;

  Decoder decoder_;
  RecordReader<T> reader_;
  int half_;  ///< Where a thread takes only one half of a record from each stage.
  Pack<std::uint32_t, 4> codes_;
  Decoder::Scales scales_[kSteps];
};

/// 4-bit weights by unquantised tokens.
template <class T>
struct RecordDecodingProduct {
  using ScaleLoader = NoScales;

  __device__ __forceinline__ static void multiply(const DenseParams& params, Pipeline<T>& pipeline,
                                                  const plan::Tile& tile, const Thread& thread,
                                                  Sums<T>& sums) {
    float unit = 0;
    format::Codes<T::kFormat>::template with_decoder<T::kTokenType>(
        params.records, thread.row(), [&]<class Decoder>(const Decoder& chosen) {
          RecordDecoder<T, Decoder> decoder(chosen, params.records, tile, thread);
          multiply_decoded(pipeline, tile.blocks(), thread, decoder, sums);
          unit = Decoder::kUnit;
        });
#pragma unroll
    for (int i = 0; i < T::kCols / 2; ++i) sums[0][i] *= unit;
  }
};

}  // namespace octavo::gpu::sm90

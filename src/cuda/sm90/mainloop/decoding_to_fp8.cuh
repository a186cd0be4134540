// The mainloop for records by FP8 tokens. A stage's codes are decoded exactly, with no scale, and
// its partial sums are then scaled and promoted. Warpgroups take turns at the tensor cores.
//
// A tile with too many tokens for all their partial sums takes them in *passes*, which share the
// decoded weights.
#pragma once

#include <cstdint>

#include "cuda/sm90/load/records.cuh"
#include "cuda/sm90/load/scales.cuh"
#include "cuda/sm90/mainloop/decoding.cuh"

namespace octavo::gpu::sm90 {

template <class T>
class Fp8RecordProduct {
 public:
  using ScaleLoader = NoScales;

  __device__ __forceinline__ static void multiply(const DenseParams& params, Pipeline<T>& pipeline,
                                                  const plan::Tile& tile, const Thread& thread,
                                                  Sums<T>& sums) {
#pragma unroll
    for (int i = 0; i < T::kCols / 2; ++i) sums[0][i] = 0;
    // Or ptxas works out the lane's places before the first tile, and then has to spill them.
    const int lane = static_cast<int>(kept(thread.lane));
    Fp8RecordProduct(params.records, thread, lane / 4, lane % 4)
        .run(pipeline, tile.blocks(), sums[0]);
  }

 private:
  using Decoder = format::Codes<T::kFormat>::Fp8Decoder;
  using TileSums = float[T::kCols / 2];
  static constexpr int kSteps = T::kMmasPerStage;
  static constexpr int kPasses = T::kShape.passes();
  static constexpr int kPassTokens = T::kTokens / kPasses;

  /// What a lane takes from a stage.
  struct Codes {
    std::uint32_t words[kSteps][2];
    Decoder::Groups groups;
  };

  struct Decoded {
    DecodedWeights<kSteps> weights;
    format::ValuePair scales;
  };

  __device__ Fp8RecordProduct(const records::Layout& layout, const Thread& thread, int pair,
                              int quad)
      : decoder_(layout, pair),
        reader_(layout, thread, pair * 4 + records::first_source(quad)),
        selector_(records::gathering(quad)) {}

  __device__ __forceinline__ Codes read(const Pipeline<T>& stage) const {
    stage.wait_until_full();
    Codes codes;
    codes.groups = decoder_.read(reader_.groups(stage, 0));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto first = reader_.codes(stage, half);
      const auto second = reader_.codes(stage, half, 1);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        codes.words[2 * half + i / 2][i % 2] =
            permute(first.values[i], second.values[i], selector_);
      }
    }
    return codes;
  }

  __device__ __forceinline__ static void decode(const Codes& codes, Decoded& decoded) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Decoder::decode(codes.words[step][0], codes.words[step][1], codes.groups, step,
                      decoded.weights[step]);
    }
    pin(decoded.weights);
    decoded.scales = Decoder::scales(codes.groups);
  }

  /// A pass's wgmmas go out back to back: split in two, they take 15% longer. `meanwhile` runs
  /// beside the last pass's.
  __device__ __forceinline__ static void multiply_stage(const Pipeline<T> stage,
                                                        const Decoded& decoded, TileSums& sums,
                                                        auto meanwhile) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto tokens = ptx::WgmmaOperand(stage.tokens()) + pass * kPassTokens * kBankBytes;
      float partial[kPassTokens / 2];
      ptx::wgmma_begin();
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        ptx::wgmma_fp8(partial, decoded.weights[i], tokens + i * kMmaBytes, i > 0);
      }
      ptx::wgmma_commit();
      if (pass == kPasses - 1) meanwhile();
      ptx::wgmma_wait<0>(partial);
      if (pass == kPasses - 1) stage.release();
#pragma unroll
      for (int i = 0; i < kPassTokens / 2; ++i) {
        float& sum = sums[pass * kPassTokens / 2 + i];
        sum = fmaf(partial[i], i / 2 % 2 == 0 ? decoded.scales.first : decoded.scales.second, sum);
      }
    }
  }

  /// While one stage is multiplied the next is read. To decode it as well gains nothing.
  __device__ __forceinline__ void run(Pipeline<T>& pipeline, int stages, TileSums& sums) const {
    Decoded decoded;
    decode(read(pipeline), decoded);
#pragma unroll 1
    for (; stages > 1; --stages) {
      Codes next;
      multiply_stage(pipeline, decoded, sums, [&] {
        pipeline.advance();
        next = read(pipeline);
      });
      decode(next, decoded);
    }
    multiply_stage(pipeline, decoded, sums, [&] { pipeline.advance(); });
  }

  Decoder decoder_;
  RecordReader<T> reader_;
  int selector_;
};

}  // namespace octavo::gpu::sm90

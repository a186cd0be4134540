// The mainloop for weights that must be decoded. They go through registers, as wgmma's 64-row
// operand, and the sums run over the whole of K. While one *part* of a stage is multiplied, the
// next is decoded.
//
// A decoder has two calls: `read(stage, part)` starts a thread's loads from shared memory, and
// `decode(weights, part)` turns what they brought into operands for `kMmasPerPart` wgmmas. Parts
// are counted within a slice.
#pragma once

#include <cstdint>

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/pipeline/pipeline.cuh"

namespace octavo::gpu::sm90 {

/// A lane's share of its warp's 16 channels, for each wgmma in a part.
template <int kMmas>
using DecodedWeights = std::uint32_t[kMmas][4];

/// They must be ready before the wgmmas' fence.
template <int kMmas>
__device__ __forceinline__ void pin(DecodedWeights<kMmas>& weights) {
#pragma unroll
  for (int i = 0; i < 4 * kMmas; ++i) ptx::pin(weights[i / 4][i % 4]);
}

/// Returns when the part before has retired, which frees its registers for the next.
template <class T, int kMmasPerPart>
__device__ __forceinline__ void start_part(const Pipeline<T>& stage, int slice, int part,
                                           const DecodedWeights<kMmasPerPart>& weights,
                                           Sums<T>& sums) {
  static_assert(T::kSlices == 1 || T::kSlices == T::kTokenLines.copies);
  const auto tokens = ptx::WgmmaOperand(stage.tokens()) + slice * T::kTokens * kBankBytes;
  ptx::wgmma_begin();
#pragma unroll
  for (int i = 0; i < kMmasPerPart; ++i) {
    // Each 128 bytes along K came in a copy of their own.
    const int bytes = (part * kMmasPerPart + i) * kMmaBytes;
    const auto cols = tokens + (bytes / kBankBytes * T::kTokens * kBankBytes + bytes % kBankBytes);
    if constexpr (T::kTokenType == DType::int8) {
      ptx::wgmma_int8(sums[0], weights[i], cols);
    } else if constexpr (T::kTokenType == DType::bf16) {
      ptx::wgmma_bf16(sums[0], weights[i], cols);
    } else {
      ptx::wgmma_fp16(sums[0], weights[i], cols);
    }
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<1>();
}

template <class T, class Decoder>
// NOLINTNEXTLINE(readability-function-cognitive-complexity): once unrolled, few branches remain.
__device__ __forceinline__ void multiply_decoded(Pipeline<T>& pipeline, int stages,
                                                 const Thread& thread, Decoder& decoder,
                                                 Sums<T>& sums) {
  constexpr int kParts = T::kMmasPerStage / Decoder::kMmasPerPart / T::kSlices;
  static_assert(kParts > 1, "A part's registers are in use until the next has started.");
  // The next part is read first, unless the wgmmas are long enough to hide both that and its
  // decoding. They then gain more by never being held up for the next stage.
  constexpr bool kReadsFirst = T::kTokens <= 128 || T::kTokenType != DType::int8;
  ptx::clear(sums[0]);
  pipeline.wait_until_full();
  decoder.read(pipeline, 0);
  Pipeline<T> started = pipeline;
  // Counted down, or ptxas works the number of stages out afresh in each.
#pragma unroll 1
  for (bool is_first = true; stages > 0; --stages, is_first = false) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      DecodedWeights<Decoder::kMmasPerPart> weights;
      decoder.decode(weights, part);
      pin(weights);
      const bool is_last = part == kParts - 1;
      if (is_last) {
        started = pipeline;
        pipeline.advance();
      }
      const auto read_next = [&] {
        if (is_last && stages == 1) return;
        if (is_last) pipeline.wait_until_full();
        decoder.read(pipeline, (part + 1) % kParts);
      };
      if constexpr (kReadsFirst) read_next();
      start_part(is_last ? started : pipeline, thread.slice<T>(), part, weights, sums);
      if constexpr (!kReadsFirst) read_next();
      if (part == 0 && !is_first) started.release();
    }
  }
  ptx::wgmma_wait<0>(sums[0]);
  started.release();
  pipeline.end_tile();
}

}  // namespace octavo::gpu::sm90

// How a warp multiplies a strip of weights. Codes go from global memory straight to the registers
// that decode them. Tokens and scales, which lanes share, go through the warp's own *stage*.
//
// Nothing is double-buffered: while one warp waits for memory, the SM's many others multiply.
//
// A strip has these calls:
//
//   load(step, stage)              starts a step's loads, and returns the codes
//   multiply(codes, stage, sums)   once the stage has landed
//   finish(sum, channel)           applies what scales remain, for the lane's channel 0 or 1
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/moe/expert.cuh"
#include "cuda/moe/streamed/params.hpp"
#include "cuda/ptx/async_load.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/quant/paired_run.cuh"

namespace octavo::gpu::streamed {

using Chunk = Pack<std::uint32_t, 4>;

struct Stage {
  std::uint32_t tokens;  ///< An address in shared memory, as is the next.
  std::uint32_t scales;
  unsigned rows;  ///< An MMA's other columns repeat the last of these, and their sums are dropped.

  /// Swizzled within each 128 bytes. Padding the rows would split every copy's lines in two.
  __device__ std::uint32_t chunk(unsigned row, unsigned index) const {
    return tokens + row * kTokenBytes + (index ^ row) * ptx::kChunkBytes;
  }
};

__device__ __forceinline__ unsigned lane_index() { return threadIdx.x % kWarpSize; }

template <DType kType>
__device__ __forceinline__ void add_product(float (&sums)[4], const std::uint32_t (&weights)[4],
                                            std::uint32_t first, std::uint32_t second) {
  if constexpr (kType == DType::bf16) {
    ptx::mma_bf16(sums, weights, {first, second});
  } else {
    ptx::mma_fp16(sums, weights, {first, second});
  }
}

__device__ __forceinline__ const std::byte* scale_row(const Product& product, unsigned expert,
                                                      unsigned channel) {
  return product.scales.row(expert, product.block_rows.quotient(static_cast<int>(channel)));
}

__device__ __forceinline__ std::uint64_t scale_offset(const Product& product, unsigned col) {
  const unsigned block = product.block_cols.quotient(static_cast<int>(col));
  return std::uint64_t{block} * product.scale_col_stride;
}

template <DType kType, class Decoder>
class RecordStrip {
 public:
  static constexpr bool kQuantizesTokens = false;
  static constexpr int kRecords = kDepth / records::kCols;
  using Codes = Pack<Chunk, 2 * kRecords>;

  __device__ RecordStrip(const Product& product, const Decoder& decoder, unsigned expert,
                         unsigned channel)
      : product_(product),
        decoder_(decoder),
        first_(product.codes.row(expert, channel / records::kRows) +
               lane_index() * records::kLaneBytes) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      channel_scales_[i] = *reinterpret_cast<const float*>(
          product.scales.row(expert, channel + lane_index() / 4 + 8 * i));
    }
  }

  __device__ Codes load(unsigned step, const Stage& stage) const {
    const unsigned group_bytes = product_.records.group_bytes;
    const unsigned own = lane_index() * records::kLaneBytes;
    Codes codes;
#pragma unroll
    for (int i = 0; i < kRecords; ++i) {
      // Past the end of K the last record stands in, and the tokens are zeros.
      const unsigned index = min(step * kRecords + i, (product_.cols - 1) / records::kCols);
      const std::byte* record =
          first_ + std::uint64_t{index} * (2 * records::kHalfBytes + group_bytes);
      codes.values[2 * i] = ptx::load_once<Chunk>(record);
      codes.values[2 * i + 1] = ptx::load_once<Chunk>(record + group_bytes + records::kHalfBytes);
      if (own < group_bytes) {
        ptx::load_chunk(stage.scales + i * group_bytes + own, record + records::kHalfBytes);
      }
    }
    return codes;
  }

  __device__ void multiply(const Codes& codes, const Stage& stage, float (&sums)[4]) const {
    const unsigned lane = lane_index();
    const std::uint32_t own = stage.chunk(min(lane % 8, stage.rows - 1), lane / 8);
#pragma unroll
    for (int i = 0; i < kDepth / records::kStepCols; ++i) {
      const auto* groups =
          ptx::shared_pointer<std::uint8_t>(stage.scales + i / 4 * product_.records.group_bytes);
      const std::uint32_t* words = codes.values[i / 2].values + i % 2 * 2;
      records::StepOperands weights;
      Decoder::decode(words[0], words[1], decoder_.read(groups, i % 4), weights);
      std::uint32_t tokens[4];
      ptx::load_matrices(tokens, (own ^ i % 2 * kBankBytes / 2) + i / 2 * kBankBytes);
      add_product<kType>(sums, weights[0], tokens[0], tokens[1]);
      add_product<kType>(sums, weights[1], tokens[2], tokens[3]);
    }
  }

  __device__ float finish(float sum, int channel) const {
    return sum * Decoder::kUnit * channel_scales_[channel];
  }

 private:
  const Product& product_;
  const Decoder& decoder_;
  const std::byte* first_;
  float channel_scales_[2];
};

inline constexpr int kSpanCols = 4 * ptx::kChunkBytes;

/// FP8 or INT8 codes in plain rows. They are widened exactly, and their partial sums are scaled.
/// A lane takes 16 neighbouring values of every *span*, and of the tokens too.
template <Format kFormat, DType kType, bool kQuantizes, int kSpanScales>
class ByteStrip {
 public:
  static constexpr bool kQuantizesTokens = kQuantizes;
  static constexpr int kSpans = kDepth / kSpanCols;

  struct Codes {
    Chunk chunks[kSpans][2];
    float scales[kSpanScales][2];  ///< Each lane of a quad has those of one span.
  };

  __device__ ByteStrip(const Product& product, unsigned expert, unsigned channel)
      : product_(product),
        codes_(product.codes.row(expert, channel + lane_index() / 4) + quad() * ptx::kChunkBytes),
        scales_{scale_row(product, expert, channel + lane_index() / 4),
                scale_row(product, expert, channel + lane_index() / 4 + 8)} {}

  __device__ Codes load(unsigned step, const Stage& /*stage*/) const {
    const unsigned first = step * kDepth;
    Codes codes{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const std::byte* row = codes_ + first + std::uint64_t{8} * i * product_.codes.row_stride;
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        if (first + span * kSpanCols + quad() * ptx::kChunkBytes >= product_.cols) continue;
        codes.chunks[span][i] = ptx::load_once<Chunk>(row + span * kSpanCols);
      }
#pragma unroll
      for (int part = 0; part < kSpanScales; ++part) {
        const unsigned col = min(first + quad() * kSpanCols + part * kPartCols, product_.cols - 1);
        codes.scales[part][i] =
            *reinterpret_cast<const float*>(scales_[i] + scale_offset(product_, col));
      }
    }
    return codes;
  }

  __device__ void multiply(const Codes& codes, const Stage& stage, float (&sums)[4]) const {
    if constexpr (kQuantizes) quantize(stage);
    const unsigned row = min(lane_index() / 4, stage.rows - 1);
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const auto tokens = [&](int i) {
        return *ptx::shared_pointer<Chunk>(stage.chunk(row, 2 * quad() + i) + span * kBankBytes);
      };
      const Chunk own[] = {tokens(0), tokens(1)};
      // Two lanes of a quad hold each part. Where parts' scales differ, they take turns to be
      // zeros.
#pragma unroll
      for (int part = 0; part < kSpanScales; ++part) {
        const bool counts = kSpanScales == 1 || quad() / 2 == part;
        float partial[4] = {};
        add_span(codes.chunks[span], counts ? own[0] : Chunk{}, counts ? own[1] : Chunk{}, partial);
        const float2 by_token =
            kQuantizes
                ? reinterpret_cast<const float2*>(token_scales(stage, 2 * span + part))[quad()]
                : float2{1, 1};
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float scale = __shfl_sync(kAllLanes, codes.scales[part][i], span, 4);
          sums[2 * i] = fmaf(partial[2 * i], scale * by_token.x, sums[2 * i]);
          sums[2 * i + 1] = fmaf(partial[2 * i + 1], scale * by_token.y, sums[2 * i + 1]);
        }
      }
    }
  }

  __device__ static float finish(float sum, int /*channel*/) { return sum; }

 private:
  /// FP8 widens to fp16 in one instruction, and that holds the tokens' codes as well.
  static constexpr DType kOperands = kQuantizes ? DType::fp16 : kType;
  using Value = std::conditional_t<kType == DType::bf16, __nv_bfloat16, __half>;

  __device__ static unsigned quad() { return lane_index() % 4; }

  __device__ static float* token_scales(const Stage& stage, unsigned part) {
    return ptx::shared_pointer<float>(stage.scales) + part * kMostGroupRows;
  }

  /// Puts the quantiser's own codes, widened, in the place of the values.
  __device__ void quantize(const Stage& stage) const {
    const int block_cols = product_.block_cols.value();
    const int cols = static_cast<int>(product_.cols);
    const int lanes = block_cols >= cols ? kWarpSize : block_cols / kWideRun;
#pragma unroll 1
    for (unsigned row = 0; row < stage.rows; ++row) {
      auto* own = ptx::shared_pointer<Chunk>(stage.chunk(row, lane_index()));
      const auto run = bit_cast<PairedRun<Value, kWideRun>>(*own);
      float amax = max_magnitude(0, run);
#pragma unroll
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        amax = ptx::max_or_nan(amax, __shfl_xor_sync(kAllLanes, amax, distance & (lanes - 1)));
      }
      const float scale = block_scale(amax, {});
      const auto codes = Encoder(scale).encode(widened(run));
      Chunk wide;
#pragma unroll
      for (int i = 0; i < 4; ++i) wide.values[i] = widen(codes.values[i]);
      *own = wide;
      if (quad() == 0) token_scales(stage, lane_index() / 4)[row] = scale;
    }
    __syncwarp();
  }

  __device__ static std::uint32_t widen(format::CodePair codes) {
    return format::Codes<kFormat>::template widen<kOperands>(codes);
  }

  __device__ static void add_span(const Chunk* codes, const Chunk& early, const Chunk& late,
                                  float (&partial)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto [first_low, first_high] = ptx::halves_of(codes[0].values[i]);
      const auto [second_low, second_high] = ptx::halves_of(codes[1].values[i]);
      const std::uint32_t* tokens = (i < 2 ? early : late).values + i % 2 * 2;
      add_product<kOperands>(
          partial, {widen(first_low), widen(second_low), widen(first_high), widen(second_high)},
          tokens[0], tokens[1]);
    }
  }

  const Product& product_;
  const std::byte* codes_;
  const std::byte* scales_[2]{};
};

/// Calls `visit` with a function from an expert and a channel to the strip that starts there.
template <Format kFormat, DType kType>
__device__ __forceinline__ void with_strips(const Product& product, bool quantizes, auto visit) {
  using Codes = format::Codes<kFormat>;
  if constexpr (Codes::kDescription.has_records) {
    Codes::template with_decoder<kType>(
        product.records, lane_index() / 4, [&]<class Decoder>(const Decoder& decoder) {
          if constexpr (is_lean<Decoder>())
            visit([&](unsigned expert, unsigned channel) {
              return RecordStrip<kType, Decoder>(product, decoder, expert, channel);
            });
        });
  } else {
    constexpr bool kMayQuantize = Codes::kDescription.byte_tokens == DType::fp8;
    const auto with = [&]<bool kQuantizes, int kSpanScales> {
      visit([&](unsigned expert, unsigned channel) {
        return ByteStrip<kFormat, kType, kQuantizes, kSpanScales>(product, expert, channel);
      });
    };
    const bool has_two = product.block_cols.value() % kSpanCols == kPartCols;
    if (kMayQuantize && quantizes) {
      has_two ? with.template operator()<kMayQuantize, 2>()
              : with.template operator()<kMayQuantize, 1>();
    } else {
      has_two ? with.template operator()<false, 2>() : with.template operator()<false, 1>();
    }
  }
}

}  // namespace octavo::gpu::streamed

// The tiled MoE kernel's mainloop for records by 16-bit tokens. While one *part* of a stage is
// multiplied, the next is decoded. A part is made of *pieces*, each one step of one MMA tile.
#pragma once

#include <cstdint>

#include "cuda/moe/expert.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/moe/widths.cuh"
#include "cuda/warp.cuh"

namespace octavo::gpu::tiled {

template <class T, class Decoder, int kCols>
class DecodingLoop {
 public:
  __device__ DecodingLoop(const Params& params, const Product& product, const Decoder& decoder,
                          const Thread& thread)
      : decoder_(decoder),
        panel_bytes_(params.stage.tokens * kBankBytes),
        record_bytes_(product.records.bytes()),
        first_record_(strip_of(thread, 0) * record_bytes_),
        lane_bytes_(thread.lane * records::kLaneBytes) {}

  /// Each stage's wgmmas retire before the next one's start, and the other warpgroup fills the gap.
  /// Were any in flight from one turn to the next, ptxas would keep their registers from all the
  /// other widths' loops.
  __device__ __forceinline__ void run(Ring& ring, int stages, Sums<T>& sums) {
#pragma unroll 1
    for (; stages > 0; --stages, ring.advance()) {
      const ptx::WgmmaOperand tokens(ptx::shared_pointer<std::byte>(ring.tokens()));
      ring.wait_until_full();
      read(ring, 0);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        records::StepOperands weights[kPieces];
        decode(part, weights);
        if (part + 1 < kParts) read(ring, part + 1);
        start(part, weights, tokens, sums);
        if (part > 0 && part + 1 < kParts)
          ptx::wgmma_wait<1>();  // Frees the last part's registers.
      }
#pragma unroll
      for (auto& tile : sums) ptx::wgmma_wait<0>(first_of<kCols>(tile));
      ptx::arrive(ring.empty());
    }
  }

 private:
  /// Each part costs a wait, which short wgmmas do not hide. Wide tiles lack the registers for two.
  static constexpr int kPieces = kCols <= 96 ? 2 : 1;
  static constexpr int kParts = records::kCols / records::kStepCols * kMmaTiles / kPieces;

  __device__ __forceinline__ static void for_each_piece(int part, auto visit) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int piece = part * kPieces + i;
      visit(i, piece / kMmaTiles, piece % kMmaTiles);
    }
  }

  __device__ __forceinline__ void read(const Ring& ring, int part) {
    for_each_piece(part, [&](int i, int step, int mma_tile) {
      const std::uint32_t record =
          ring.weights() + first_record_ + mma_tile * kConsumerWarps * record_bytes_;
      if (step % 2 == 0) {
        const int skipped = step == 0 ? 0 : record_bytes_ - records::kHalfBytes;
        codes_[mma_tile] =
            *ptx::shared_pointer<Pack<std::uint32_t, 4>>(record + skipped + lane_bytes_);
      }
      scales_[i] =
          decoder_.read(ptx::shared_pointer<std::uint8_t>(record + records::kHalfBytes), step);
    });
  }

  __device__ __forceinline__ void decode(int part, records::StepOperands* weights) const {
    for_each_piece(part, [&](int i, int step, int mma_tile) {
      const std::uint32_t* words = codes_[mma_tile].values + step % 2 * 2;
      Decoder::decode(words[0], words[1], scales_[i], weights[i]);
#pragma unroll
      for (int j = 0; j < 8; ++j) ptx::pin(weights[i][j / 4][j % 4]);
    });
  }

  __device__ __forceinline__ void start(int part, const records::StepOperands* weights,
                                        ptx::WgmmaOperand tokens, Sums<T>& sums) const {
    ptx::wgmma_begin();
    for_each_piece(part, [&](int i, int step, int mma_tile) {
#pragma unroll
      for (int mma = 0; mma < 2; ++mma) {
        const auto cols = tokens + step / 2 * panel_bytes_ + (step % 2 * 2 + mma) * kMmaBytes;
        if constexpr (T::kTokenType == DType::bf16) {
          ptx::wgmma_bf16(first_of<kCols>(sums[mma_tile]), weights[i][mma], cols);
        } else {
          ptx::wgmma_fp16(first_of<kCols>(sums[mma_tile]), weights[i][mma], cols);
        }
      }
    });
    ptx::wgmma_commit();
  }

  const Decoder& decoder_;
  int panel_bytes_;
  int record_bytes_;
  int first_record_;
  int lane_bytes_;
  Pack<std::uint32_t, 4> codes_[kMmaTiles];
  Decoder::Scales scales_[kPieces];
};

template <class T>
struct Decoding {
  /// Returns what the sums count.
  __device__ __forceinline__ static float multiply(const Params& params, const Product& product,
                                                   int rows, const Thread& thread, Ring& ring,
                                                   Sums<T>& sums) {
    float unit = 0;
    format::Codes<T::kFormat>::template with_decoder<T::kTokenType>(
        product.records, thread.row(), [&]<class Decoder>(const Decoder& decoder) {
          if constexpr (is_lean<Decoder>())
            with_width<T>(rows, [&]<int kCols> {
              DecodingLoop<T, Decoder, kCols>(params, product, decoder, thread)
                  .run(ring, product.stages, sums);
            });
          unit = Decoder::kUnit;
        });
    return unit;
  }
};

}  // namespace octavo::gpu::tiled

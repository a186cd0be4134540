// A warp's share of a W4A8 tile.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/quad.cuh"
#include "cuda/sm80/ring.cuh"
#include "cuda/sm80/rows.cuh"
#include "format/qserve.hpp"
#include "numeric/int8.hpp"

namespace octavo::gpu::sm80 {

template <class T>
class W4A8Product {
 public:
  using Sum = int;
  static constexpr bool kHoldsQuads = false;  ///< The packed order fixes a thread's channels.

  __device__ W4A8Product(const Problem& problem, const plan::Tile& tile, const Seat& seat)
      : problem_(problem),
        seat_(seat),
        tokens_(token_loader<T>(problem.a.codes, tile, seat)),
        token_reader_(seat.lane) {
    const Weights& b = problem.b;
    // A warp beyond the edge loads the last pack, and its results are not stored.
    const int channel =
        min(seat.first_channel(tile), static_cast<int>(b.codes.rows) - kWarpChannels);
    packs_ = element<std::byte>(b.codes, channel, 0) + seat.lane * kChunkBytes;
    const ConstMatrix& groups = seat.lane < kGroupWords ? b.group_scales : b.group_zeros;
    group_words_ =
        static_cast<const std::byte*>(groups.data) + channel + seat.lane % kGroupWords * 4;
    group_stride_ = groups.row_stride;
    // These are needed last, when nothing is left to hide a trip to memory.
    ptx::prefetch_to_l2(address_of(b.scales, channel + seat.lane, 0));
    ptx::prefetch_to_l2(
        address_of(problem.a.scales,
                   tile.first_token + min(static_cast<int>(threadIdx.x), tile.tokens - 1), 0));
  }

  __device__ void multiply(Ring<T>& ring, Sums<T, int>& sums) const {
    ring.run(
        problem_.k(), [&](auto whole) { load<whole.value>(ring.to_fill(), ring.block_to_load()); },
        [&] {
          // All of the oldest stage has landed, and no warp still reads the one to fill.
          __syncthreads();
          if (ring.has_block_to_load()) load<true>(ring.to_fill(), ring.block_to_load());
          if (ring.has_block()) add_stage(ring.oldest(), sums);
        });
  }

  /// A function from a token's four sums, from this channel on, to its results.
  __device__ auto finisher(const Destination& output, int channel) const {
    return [&problem = problem_, scales = load_quad(transposed(problem_.b.scales), channel, 0),
            zeros = load_quad(transposed(problem_.b.zeros), channel, 0),
            biases = load_quad(output.bias, channel, int8::kNoBias)](int token,
                                                                     const Pack<int, 4>& sums) {
      const float token_scale = load_float(problem.a.scales, token, 0);
      Quad results = biases;
      if (problem.b.zeros.data != nullptr) {
        const float row_sum = load_float(problem.a.sums, token, 0);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          results.values[i] = int8::offset(zeros.values[i], row_sum, biases.values[i]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        results.values[i] =
            int8::result(sums.values[i], scales.values[i], token_scale, results.values[i]);
      }
      return results;
    };
  }

 private:
  static constexpr int kGroupWords = kWarpChannels / 4;  // Of scales, and then as many of zeros.

  template <bool kWhole>
  __device__ void load(const Stage& stage, int block) const {
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
      ptx::load_chunk(pack(stage, depth),
                      packs_ + block * T::kWeightCodeBytes + depth * qserve::kPackBytes);
    }
    if (has_groups() && seat_.lane < 2 * kGroupWords) {
      ptx::load_word(group_word(stage, seat_.lane), group_words_ + block * group_stride_);
    }
    tokens_.template load<kWhole>(stage.tokens, block);
  }

  __device__ void add_stage(const Stage& stage, Sums<T, int>& sums) const {
    std::uint32_t weights[kDepths][kHalves][4];
    decode(stage, weights);
#pragma unroll
    for (int fragment = 0; fragment < T::kFragments; ++fragment) {
      std::uint32_t tokens[kDepths][2];
      token_reader_.read(tokens, stage.tokens, fragment);
#pragma unroll
      for (int depth = 0; depth < kDepths; ++depth) {
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          ptx::mma_int8(sums[fragment][half], weights[depth][half], tokens[depth]);
        }
      }
    }
  }

  __device__ bool has_groups() const { return problem_.b.group_scales.data != nullptr; }

  /// A lane's 16 bytes of a pack are already its share of two operands.
  __device__ std::uint32_t pack(const Stage& stage, int depth) const {
    return stage.weights + depth * qserve::kPackBytes + seat_.lane * kChunkBytes;
  }

  __device__ static std::uint32_t group_word(const Stage& stage, int word) {
    return stage.weights + T::kWeightCodeBytes + 4 * word;
  }

  __device__ void decode(const Stage& stage, std::uint32_t (&weights)[kDepths][kHalves][4]) const {
    const auto read = [&](int first, std::uint32_t absent) {
      return has_groups() ? shared_at<std::uint32_t>(group_word(stage, first + seat_.row()))
                          : absent;
    };
    const std::uint32_t scales = read(0, qserve::kUnitScales);
    const std::uint32_t zeros = read(kGroupWords, 0);
#pragma unroll
    for (int depth = 0; depth < kDepths; ++depth) {
      const auto codes = shared_at<Pack<std::uint32_t, 4>>(pack(stage, depth));
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const qserve::Decoder decoder(scales, zeros, 2 * half + i % 2);
          weights[depth][half][i] = decoder(codes.values[i] >> 4 * half);
        }
      }
    }
  }

  const Problem& problem_;
  const Seat& seat_;
  RowLoader<T::kTurns, T::kSliceWarps> tokens_;
  TokenReader token_reader_;
  const std::byte* packs_;
  const std::byte* group_words_;
  std::int64_t group_stride_;
};

}  // namespace octavo::gpu::sm80

// QServe's mainloop for few tokens, where decoding is all the work. It uses mma.sync.
//
// Two neighbouring warps share 32 channels. Each takes half of every stage's K, so that no packed
// byte is read twice, and at the end they trade sums to hold 16 channels each, as after wgmma.
// Weights stay raised by 128. One more product for each pack makes up for that in all its channels.
// Over half of the longest K, raised sums still fit in int32.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/ptx/math.cuh"
#include "cuda/sm90/load/lone_token_row.cuh"
#include "cuda/sm90/pipeline/pipeline.cuh"
#include "cuda/swizzle.cuh"
#include "cuda/warp.cuh"
#include "format/qserve.hpp"

namespace octavo::gpu::sm90 {

template <class T>
class NarrowProduct {
  static_assert(T::kSplits, "The ring is taken to be idle after one tile.");

 public:
  __device__ explicit NarrowProduct(const Thread& thread)
      : is_high_(thread.warp % 2 == 1),
        token_place_(kept(
            place_of(T::kQuantizes ? 0 : thread.lane % 8, thread.warp % 2 * 4 + thread.lane / 8))),
        pack_place_(kept(thread.warp * kWarpBytes + thread.lane * kChunkBytes)),
        group_place_(kept((thread.warp / 2 * 8 + thread.row()) * 4)) {}

  __device__ void multiply(Pipeline<T>& pipeline, int stages, int (&totals)[T::kTokens / 2]) {
    const Pipeline<T> first = pipeline;
    Pipeline<T> done = first;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage, pipeline.advance()) {
      if (stage > 0) done.release();
      pipeline.wait_until_full();
      add(read(pipeline,
               T::kQuantizes ? first.tokens() + lone_token_offset<T>(stage) : pipeline.tokens()));
      done = pipeline;
    }
    trade(first, totals);
  }

 private:
  using Words = Pack<std::uint32_t, 4>;
  static constexpr int kWarpPacks = T::kMmasPerStage / 2;
  static constexpr int kWarpBytes = kWarpPacks * qserve::kPackBytes;

  /// What a thread takes from a stage.
  struct Codes {
    Words packs[kWarpPacks];
    std::uint32_t tokens[T::kFragments][4];
    std::uint32_t scales;
    std::uint32_t zeros;
  };

  __device__ static Words& pack_at(const Pipeline<T>& stage, std::uint32_t place, int pack) {
    return *reinterpret_cast<Words*>(stage.weights() + place + pack * qserve::kPackBytes);
  }

  __device__ Codes read(const Pipeline<T>& stage, const std::byte* tokens) const {
    Codes codes;
    const auto* groups =
        ptx::shared_pointer<std::uint32_t>(ptx::shared_address(stage.slot()) + group_place_);
    codes.scales = groups[0];
    codes.zeros = groups[T::kChannels / 4];
#pragma unroll
    for (int i = 0; i < kWarpPacks; ++i) codes.packs[i] = pack_at(stage, pack_place_, i);
#pragma unroll
    for (int i = 0; i < T::kFragments; ++i) {
      ptx::load_matrices(codes.tokens[i], ptx::shared_address(tokens) + token_place_ +
                                              i * kFragmentCols * kBankBytes);
    }
    return codes;
  }

  __device__ void add(const Codes& codes) {
    constexpr std::uint32_t kLowering[] = {qserve::kRaise, qserve::kRaise, qserve::kRaise,
                                           qserve::kRaise};
#pragma unroll
    for (int pack = 0; pack < kWarpPacks; ++pack) {
      std::uint32_t weights[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const qserve::Decoder decoder(codes.scales, codes.zeros, i / 4 * 2 + i % 2);
        weights[i / 4][i % 4] = decoder.raised(codes.packs[pack].values[i % 4] >> i / 4 * 4);
      }
#pragma unroll
      for (int i = 0; i < T::kFragments; ++i) {
        const std::uint32_t tokens[] = {codes.tokens[i][2 * pack], codes.tokens[i][2 * pack + 1]};
        ptx::mma_int8(corrections_[i], kLowering, tokens);
        ptx::mma_uint8(low_[i], weights[0], tokens);
        ptx::mma_uint8(high_[i], weights[1], tokens);
      }
    }
  }

  /// A warp leaves its neighbour's sums where its own packs were, which no other warp reads.
  __device__ void trade(const Pipeline<T>& stage, int (&totals)[T::kTokens / 2]) const {
    static_assert(T::kFragments <= kWarpPacks);
    Words own[T::kFragments];
#pragma unroll
    for (int i = 0; i < T::kFragments; ++i) {
      Words given;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const std::uint32_t correction = corrections_[i][j];
        given.values[j] = correction + (is_high_ ? low_[i][j] : high_[i][j]);
        own[i].values[j] = correction + (is_high_ ? high_[i][j] : low_[i][j]);
      }
      pack_at(stage, pack_place_, i) = given;
    }
    ptx::wait_for_group<T::kConsumerThreads, 1>(0);
#pragma unroll
    for (int i = 0; i < T::kFragments; ++i) {
      const Words received = pack_at(stage, pack_place_ ^ kWarpBytes, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        totals[4 * i + j] = static_cast<int>(own[i].values[j] + received.values[j]);
      }
    }
  }

  bool is_high_;               ///< Whether this warp ends with the channels of the high nibbles.
  std::uint32_t token_place_;  ///< A lone token stands for all eight of a fragment.
  std::uint32_t pack_place_;
  std::uint32_t group_place_;
  int low_[T::kFragments][4] = {};
  int high_[T::kFragments][4] = {};
  int corrections_[T::kFragments][4] = {};
};

}  // namespace octavo::gpu::sm90

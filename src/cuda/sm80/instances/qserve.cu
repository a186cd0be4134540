// QServe's packed weights by INT8 tokens.
#include "cuda/sm80/kernels/matmul.cuh"
#include "format/qserve.hpp"

namespace octavo::gpu::sm80 {

/// A warp's part of a stage holds a pack for each step, and then its group's scales and zeros.
template <>
class IntegerWeights<Format::qserve> {
 public:
  static constexpr bool kHoldsQuads = false;  ///< The packed order fixes a thread's channels.
  static constexpr bool kMayHaveZeros = true;

  __device__ IntegerWeights(const Inputs& inputs, const plan::Tile& tile,
                            const ThreadCoords& thread)
      : inputs_(inputs),
        thread_(thread),
        loaded_word_(kept(kCodeBytes + 4 * thread.lane)),
        read_word_(kept(kCodeBytes + 4 * thread.row())) {
    // A warp beyond the edge loads the last pack, and its results are not stored.
    const int channel =
        min(thread.first_channel(tile), static_cast<int>(inputs.weights.rows) - kWarpChannels);
    packs_ = element<std::byte>(inputs.weights, channel, 0) + tile.expert * inputs.expert_stride +
             thread.lane * kChunkBytes;
    const ConstMatrix& groups =
        thread.lane < kGroupWords ? inputs.group_scales : inputs.group_zeros;
    group_words_ = static_cast<const std::byte*>(groups.data) +
                   tile.expert * groups.rows * groups.row_stride + channel +
                   thread.lane % kGroupWords * 4;
    group_stride_ = groups.row_stride;
  }

  /// Packs are padded, so every block is whole.
  template <bool kWhole>
  __device__ void load(std::uint32_t part, int block) const {
#pragma unroll
    for (int step = 0; step < kMmaSteps; ++step) {
      ptx::load_chunk(pack(part, step), packs_ + block * kCodeBytes + step * qserve::kPackBytes);
    }
    if (has_groups() && thread_.lane < 2 * kGroupWords) {
      ptx::load_word(part + loaded_word_, group_words_ + block * group_stride_);
    }
  }

  __device__ void read(Int8Operands& weights, std::uint32_t part) const {
    const auto of_group = [&](int first, std::uint32_t absent) {
      return has_groups() ? shared_at<std::uint32_t>(part + read_word_ + 4 * first) : absent;
    };
    const std::uint32_t scales = of_group(0, qserve::kUnitScales);
    const std::uint32_t zeros = of_group(kGroupWords, 0);
#pragma unroll
    for (int step = 0; step < kMmaSteps; ++step) {
      const auto codes = shared_at<Pack<std::uint32_t, 4>>(pack(part, step));
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const qserve::Decoder decoder(scales, zeros, 2 * half + i % 2);
          weights[step][half][i] = decoder(codes.values[i] >> 4 * half);
        }
      }
    }
  }

 private:
  static_assert(qserve::kPackSide == kWarpChannels && qserve::kGroupCols == kTokenRowBytes);
  static constexpr int kCodeBytes = kMmaSteps * qserve::kPackBytes;
  static constexpr int kGroupWords = kWarpChannels / 4;  // Of scales, and then as many of zeros.

  __device__ bool has_groups() const { return inputs_.group_scales.data != nullptr; }

  /// A lane's 16 bytes of a pack are already its share of two operands.
  __device__ std::uint32_t pack(std::uint32_t part, int step) const {
    return part + step * qserve::kPackBytes + thread_.lane * kChunkBytes;
  }

  const Inputs& inputs_;
  const ThreadCoords& thread_;
  std::uint32_t loaded_word_;  ///< The places of the group's words, within a part.
  std::uint32_t read_word_;
  const std::byte* packs_;
  const std::byte* group_words_;
  std::int64_t group_stride_;
};

template Launcher launch_kernel<Format::qserve, DType::int8>;

}  // namespace octavo::gpu::sm80

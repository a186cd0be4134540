// From a stage's rows of 8-bit codes to mma.sync's operands.
#pragma once

#include <cstdint>

#include "cuda/ptx/shared.cuh"
#include "cuda/sm80/pipeline/tiling.cuh"
#include "cuda/swizzle.cuh"

namespace octavo::gpu::sm80 {

class TokenReader {
 public:
  __device__ explicit TokenReader(int lane) : place_(place_of(lane % 8, lane / 8)) {}

  /// Eight tokens' operands, for an even step and the next.
  __device__ void read(std::uint32_t (*words)[2], std::uint32_t part, int fragment,
                       int step) const {
    std::uint32_t four[4];
    ptx::load_matrices(four,
                       moved(part + place_, 0, 2 * step) + fragment * kMmaTokens * kTokenRowBytes);
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i / 2][i % 2] = four[i];
  }

  /// The same for each step of a stage.
  __device__ void read(std::uint32_t (&words)[kMmaSteps][2], std::uint32_t part,
                       int fragment) const {
#pragma unroll
    for (int step = 0; step < kMmaSteps; step += 2) read(words + step, part, fragment, step);
  }

 private:
  std::uint32_t place_;
};

class WeightReader {
 public:
  __device__ explicit WeightReader(int lane) : place_(place_of(lane % 16, lane / 16)) {}

  /// A warp's operands at one step.
  __device__ void read(std::uint32_t (&words)[kHalves][4], std::uint32_t part, int step) const {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      ptx::load_matrices(words[half], moved(part + place_, half * kMmaChannels, 2 * step));
    }
  }

 private:
  std::uint32_t place_;
};

}  // namespace octavo::gpu::sm80

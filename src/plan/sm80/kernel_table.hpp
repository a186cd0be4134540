// The compiled sm80 kernels. Each pair of operands here has a line in `cuda/sm80/instances`.
#pragma once

#include <array>
#include <tuple>

#include "plan/sm80/kernel.hpp"

namespace octavo::plan::sm80 {

constexpr Kernel fp8_tile(int tokens, int channels, int warps, int abreast, int scale_steps = 1) {
  return {.operands = {Format::fp8, DType::fp8},
          .mainloop = Mainloop::widening,
          .scaling = Scaling::partial_sums,
          .work = Work::dense,
          .tokens = tokens,
          .channels = channels,
          .warps_per_scheduler = warps,
          .abreast = abreast,
          .scale_steps = scale_steps};
}

/// For weights whose blocks hold a warp's channels. That saves a multiplication for most sums.
constexpr Kernel coarse(Kernel kernel) {
  kernel.channels_per_scale = kWarpChannels;
  return kernel;
}

constexpr Kernel interleaved(Kernel kernel) {
  kernel.mainloop = Mainloop::interleaved;
  kernel.scaling = Scaling::running_sums;
  return kernel;
}

constexpr Kernel grouped(Kernel kernel) {
  kernel.work = Work::grouped;
  return kernel;
}

/// For one scale along K. Memory limits the tiles of few tokens, so they would gain nothing.
constexpr Kernel scaled_once(Kernel kernel) {
  kernel.scaling = Scaling::epilogue;
  return kernel;
}

inline constexpr std::array kFp8Tiles = {
    fp8_tile(8, 32, 4, 1),
    fp8_tile(8, 64, 4, 1),
    fp8_tile(16, 32, 4, 2),
    fp8_tile(16, 64, 4, 2),
    fp8_tile(32, 32, 2, 4),
    fp8_tile(32, 64, 3, 2),
    fp8_tile(64, 64, 2, 8),
    fp8_tile(128, 128, 2, 2),
    coarse(fp8_tile(64, 64, 2, 8)),
    coarse(fp8_tile(64, 128, 2, 8)),
    coarse(fp8_tile(64, 192, 3, 1)),
    coarse(fp8_tile(96, 128, 2, 4)),
    coarse(fp8_tile(128, 128, 2, 2)),
    coarse(interleaved(fp8_tile(128, 256, 2, 2))),
    fp8_tile(16, 64, 3, 2, 4),
    fp8_tile(64, 128, 2, 2, 4),
    grouped(fp8_tile(16, 64, 3, 2)),
    grouped(fp8_tile(64, 128, 2, 2)),
    grouped(fp8_tile(32, 128, 2, 2, 4)),
    scaled_once(fp8_tile(64, 64, 2, 8)),
    scaled_once(fp8_tile(64, 192, 3, 2)),
    scaled_once(fp8_tile(128, 128, 2, 2)),
    scaled_once(interleaved(fp8_tile(128, 256, 2, 2))),
    scaled_once(grouped(fp8_tile(64, 128, 2, 2))),
};

constexpr Kernel qserve_tile(int tokens, int channels, int warps) {
  return {{Format::qserve, DType::int8},
          Mainloop::integer,
          Scaling::epilogue,
          Work::dense,
          tokens,
          channels,
          warps};
}

inline constexpr std::array kQServeTiles = {
    qserve_tile(8, 32, 4),    qserve_tile(8, 128, 4),           qserve_tile(16, 32, 4),
    qserve_tile(16, 128, 4),  qserve_tile(32, 32, 4),           qserve_tile(64, 64, 3),
    qserve_tile(128, 128, 2), grouped(qserve_tile(16, 128, 4)), grouped(qserve_tile(64, 64, 3)),
};

/// Four kernels serve a pair of operands, as each takes any width, and dense or grouped work.
constexpr std::array<Kernel, 4> general_tiles(const format::Operands& operands) {
  const bool exact = operands.has_exact_sums();
  const auto tile = [&](int tokens, int warps) {
    return Kernel{operands,
                  exact ? Mainloop::integer : Mainloop::weight_only,
                  exact ? Scaling::epilogue : Scaling::weights,
                  Work::either,
                  tokens,
                  kAnyWidth,
                  warps};
  };
  return {tile(16, 4), tile(32, 3), tile(64, 3), tile(128, 2)};
}

/// For scales that span a stage. With fewer tokens memory is the limit, and with more it is cheaper
/// to scale the weights than the sums.
constexpr std::array<Kernel, 3> promoting_tiles(const format::Operands& operands) {
  const auto tile = [&](int channels, int warps, int segments) {
    return Kernel{.operands = operands,
                  .mainloop = Mainloop::promoting,
                  .scaling = Scaling::partial_sums,
                  .work = Work::dense,
                  .tokens = 64,
                  .channels = channels,
                  .warps_per_scheduler = warps,
                  .segments = segments};
  };
  return {tile(64, 3, 1), tile(64, 2, 2), tile(128, 2, 2)};
}

/// As general as `general_tiles`, with stages that are one record deep.
constexpr std::array<Kernel, 5> record_tiles(const format::Operands& operands) {
  const auto tile = [&](int tokens, int warps) {
    return Kernel{.operands = operands,
                  .mainloop = Mainloop::records,
                  .scaling = Scaling::weights,
                  .work = Work::either,
                  .tokens = tokens,
                  .channels = kAnyWidth,
                  .warps_per_scheduler = warps,
                  .segments = 2};
  };
  return {tile(8, 6), tile(16, 4), tile(32, 4), tile(64, 3), tile(128, 2)};
}

inline constexpr auto kKernels = std::apply(
    [](auto... kernels) { return std::array{kernels...}; },
    std::tuple_cat(
        kFp8Tiles, kQServeTiles, general_tiles({Format::int8, DType::int8}),
        general_tiles({Format::fp8, DType::bf16}), general_tiles({Format::fp8, DType::fp16}),
        general_tiles({Format::int8, DType::bf16}), general_tiles({Format::int8, DType::fp16}),
        promoting_tiles({Format::fp8, DType::bf16}), promoting_tiles({Format::fp8, DType::fp16}),
        record_tiles({Format::uint4, DType::bf16}), record_tiles({Format::uint4, DType::fp16}),
        record_tiles({Format::e2m1, DType::bf16}), record_tiles({Format::e2m1, DType::fp16})));

inline constexpr int kKernelCount = static_cast<int>(kKernels.size());

}  // namespace octavo::plan::sm80

// Chooses and launches a quantiser.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/quant/one_pass.cuh"
#include "cuda/quant/two_pass.cuh"
#include "cuda/quant/whole_row.cuh"
#include "cuda/runtime/launch.hpp"

namespace octavo::gpu {
namespace {

struct Fp8Output : Quantized {
  QuantizeOptions options;

  __device__ float scale_for(float amax) const { return block_scale(amax, options); }

  template <int kRun>
  __device__ static auto encode(const Pack<float, kRun>& run, const Encoder& encoder) {
    return encoder.encode(run);
  }
};

int ceil_log2(std::int64_t value) {
  return static_cast<int>(std::bit_width(static_cast<std::uint64_t>(value - 1)));
}

template <class T>
void launch_quantizer(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
                      const DeviceScope& device, void* stream) {
  const bool wide = has_wide_runs(x, out);
  const std::int64_t blocks = out.scales.rows * out.scales.cols;
  const std::int64_t runs_per_row = out.block.cols / (wide ? kWideRun : 1);

  if (wide && out.block.rows == 1 && out.block.cols <= one_pass::kMaxBlockCols &&
      blocks <= kMaxExtent - one_pass::kThreads) {
    const one_pass::Params params{
        .x = x,
        .out = out,
        .options = options,
        .blocks_per_row = Divisor(static_cast<int>(out.scales.cols)),
        .blocks = static_cast<int>(blocks),
        .log2_lanes = ceil_log2(ceil_div(runs_per_row, one_pass::kRunsPerLane))};
    const LaunchShape shape{
        .blocks = ceil_div(params.blocks, one_pass::kThreads >> params.log2_lanes),
        .threads = one_pass::kThreads};
    return launch<one_pass::quantize<T>>(params, shape, device, stream);
  }

  if (wide && out.block.rows == 1 && out.scales.cols == 1 && whole_row::takes_runs(out.codes)) {
    return whole_row::launch_rows<T, kNormRun>(x, Fp8Output{out, options}, device, stream);
  }

  constexpr int kRunsPerThread = 4;
  const int log2_threads =
      std::clamp(ceil_log2(ceil_div(out.block.rows * runs_per_row, kRunsPerThread)), ceil_log2(32),
                 ceil_log2(two_pass::kMaxThreads));
  const two_pass::Params params{x, out, options, std::min(log2_threads, ceil_log2(runs_per_row))};
  const LaunchShape shape{.blocks = static_cast<int>(std::min(blocks, kMaxExtent)),
                          .threads = 1 << log2_threads};
  if (wide) {
    launch<two_pass::quantize<T, kWideRun>>(params, shape, device, stream);
  } else {
    launch<two_pass::quantize<T, 1>>(params, shape, device, stream);
  }
}

}  // namespace

void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
              const Context& context) {
  const DeviceScope device(context.device_index);
  with_float_type(
      x.dtype, [&]<class T>(T) { launch_quantizer<T>(x, out, options, device, context.stream); });
}

}  // namespace octavo::gpu

// Turns a layer and its streamed launch into kernel parameters.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/moe/streamed/kernel.cuh"

namespace octavo::gpu {
namespace streamed {
namespace {

// About what memory delivers while a launch starts, and while one ends and the next starts.
constexpr std::int64_t kGateUpPrefetchBytes = 6 << 20;
constexpr std::int64_t kDownPrefetchBytes = 12 << 20;

Strided strided(const ConstMatrix& matrix, std::int64_t expert_stride = 0) {
  const int size = size_of(matrix.dtype);
  return {static_cast<const std::byte*>(matrix.data), expert_stride * size,
          static_cast<unsigned>(matrix.row_stride * size)};
}

Product product_of(const Projection& projection, const Pass& pass, const ConstMatrix& tokens,
                   const Matrix& out, bool is_down) {
  const Weights& weights = projection.weights;
  const auto divisor = [](std::int64_t value) { return Divisor(static_cast<int>(value)); };
  return {pass,
          strided(tokens),
          strided(weights.codes, weights.code_stride),
          strided(weights.scales, weights.scale_stride),
          projection.bias,
          ResultRows::of(out),
          is_down,
          static_cast<unsigned>(weights.cols),
          divisor(ceil_div(weights.cols, kDepth)),
          static_cast<int>(out.cols / kStripRows),
          weights.rows > out.cols ? 1 : 0,
          format::has_records(weights) ? records::layout_of(weights) : records::Layout{},
          divisor(weights.block.rows),
          divisor(weights.block.cols),
          static_cast<unsigned>(weights.scales.col_stride * sizeof(float))};
}

Prefetch prefetch_of(const Weights& weights, std::int64_t wanted_bytes, int rows, int blocks) {
  const ConstMatrix& codes = weights.codes;
  const std::int64_t bytes = (codes.rows - 1) * codes.row_stride + codes.cols;
  const std::int64_t nearest = (wanted_bytes + bytes / 2) / bytes;
  const int experts = static_cast<int>(std::min<std::int64_t>({nearest, rows, blocks}));
  if (experts == 0) return {};
  return {strided(codes, weights.code_stride), Divisor(experts), static_cast<unsigned>(bytes),
          static_cast<unsigned>(round_up(ceil_div(bytes, blocks / experts), plan::kBankBytes))};
}

template <std::size_t kIndex = 0>
void start(const format::Operands& operands, const Params& params, const LaunchShape& shape,
           const Queue& queue) {
  constexpr auto kFormat = static_cast<Format>(kIndex);
  if constexpr (has_kernel(format::description_of(kFormat))) {
    if (operands == format::Operands{kFormat, DType::bf16}) {
      launch<streamed_moe<kFormat, DType::bf16>>(params, shape, queue.device, queue.stream);
    } else if (operands.weights == kFormat) {
      launch<streamed_moe<kFormat, DType::fp16>>(params, shape, queue.device, queue.stream);
    }
  }
  if constexpr (kIndex + 1 < format::kCount) start<kIndex + 1>(operands, params, shape, queue);
}

}  // namespace
}  // namespace streamed

void launch_moe(const MoeProblem& problem, const plan::streamed::Launch& launch,
                const Queue& queue) {
  const Matrix hidden = launch.place(problem, queue.workspace).hidden;
  const auto gate_up =
      streamed::product_of(problem.gate_up, launch.gate_up, problem.x.codes, hidden, false);
  const auto down = streamed::product_of(problem.down, launch.down, hidden, problem.out, true);
  for (const streamed::Product& product : {gate_up, down}) {
    const DType type = product.is_down ? hidden.dtype : problem.x.codes.dtype;
    streamed::start({problem.down.weights.format, type},
                    {product,
                     streamed::prefetch_of(problem.gate_up.weights, streamed::kGateUpPrefetchBytes,
                                           problem.rows(), launch.blocks),
                     streamed::prefetch_of(problem.down.weights, streamed::kDownPrefetchBytes,
                                           problem.rows(), launch.blocks),
                     problem.choices, Divisor(problem.top_k()), problem.gate,
                     Divisor(launch.group_rows), Divisor(launch.blocks), Divisor(launch.warps),
                     Divisor(problem.tokens()), launch.quantizes},
                    {.blocks = launch.blocks,
                     .threads = launch.warps * plan::kWarpSize,
                     .shared_bytes = product.shared_bytes,
                     .overlaps = queue.overlaps},
                    queue);
  }
}

}  // namespace octavo::gpu

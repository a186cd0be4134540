// Turns a problem and its launch into kernel parameters.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <numeric>
#include <type_traits>

#include "cuda/backend.hpp"
#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/params.hpp"
#include "numeric/int8.hpp"

namespace octavo::gpu {
namespace sm90 {
namespace {

using plan::Multicast;

/// `codes` has a row for each line.
Operand make_operand(const ConstMatrix& codes, const Lines& lines, int tile_rows, bool multicast,
                     const Stack& stack = {}, bool reads_ahead = false, int group_bytes = 0) {
  const int rows = static_cast<int>(codes.rows) * lines.rows;
  const int cols = lines.cols + group_bytes / kPackedElementBytes;
  const bool is_packed = lines.rows > 1;  // Such weights need no swizzle.
  const auto map_of = [&](int height) {
    return make_tensor_map(codes, {height / lines.rows, cols, !is_packed, reads_ahead}, stack);
  };
  const int last_start = (rows - 1) / tile_rows * tile_rows;
  const int last_rows = rows - last_start;
  const int whole_rows = multicast ? tile_rows / 2 : tile_rows;
  const CUtensorMap last = map_of(last_rows);
  return {.whole = rows >= tile_rows && whole_rows != last_rows ? map_of(whole_rows) : last,
          .last = last,
          .whole_below = rows - rows % tile_rows,
          .last_start = last_start,
          .last_rows = last_rows,
          .multicast = multicast,
          .group_bytes = group_bytes};
}

/// Memory streams up to 2% faster when a miss reads 256 bytes, but short or shared streams lose
/// more. So only experts with few rows each read ahead.
Operand make_weights(const Problem& problem, const Launch& launch) {
  const KernelShape& shape = launch.shape();
  const Weights& b = problem.b;
  return make_operand(in_lines(b), weight_lines(shape), shape.channels,
                      launch.multicast == Multicast::weights, stack_of(b),
                      b.is_stack && problem.m() / problem.experts() <= kMmaRows,
                      launch.records.group_bytes);
}

StreamedScales make_scales(const Problem& problem, const KernelShape& shape) {
  const Tokens& a = problem.a;
  const int steps = steps_per_slot(shape);
  // Where a scale spans several steps or tokens, a slot repeats it, and TMA cannot. It is also slow
  // to fill a box that is wider than the matrix.
  const bool boxed = shape.promotes() && !shape.swapped && a.block.rows == 1 &&
                     a.block.cols <= shape.k_per_scale && a.scales.cols >= steps &&
                     plan::has_copyable_rows(a.scales) && a.scale_gap == 0;
  const std::int64_t rows = problem.b.block.rows >= problem.n() ? 0 : problem.b.block.rows;
  return {Scales::of(problem, shape.k_per_scale),
          problem.b.group_scales,
          problem.b.group_zeros,
          std::countr_zero(static_cast<unsigned>(std::gcd(rows, shape.channels))),
          has_aligned_rows(transposed(problem.b.scales), 16) && problem.b.scale_stride % 4 == 0,
          boxed,
          boxed ? make_tensor_map(a.scales, {shape.tokens, steps, steps == 8}) : CUtensorMap{}};
}

Factors make_factors(const Problem& problem, bool with_scales) {
  const auto from = [](const ConstMatrix& column, int count, float absent, std::int64_t run = 1,
                       std::int64_t expert_stride = 0) {
    const int size = size_of(column.dtype);
    return Factor{column.data,
                  column.row_stride * size,
                  expert_stride * size,
                  Divisor(static_cast<int>(run)),
                  count - 1,
                  column.dtype,
                  absent};
  };
  const Tokens& a = problem.a;
  const Weights& b = problem.b;
  return {
      {from(with_scales ? b.scales : ConstMatrix{}, problem.n(), 1, b.block.rows, b.scale_stride),
       from(transposed(problem.bias), problem.n(), int8::kNoBias),
       from(with_scales ? a.scales : ConstMatrix{}, problem.m(), 1, a.block.rows, a.scale_gap),
       from(b.zeros, problem.n(), 0), from(a.sums, problem.m(), 0)},
      with_scales || problem.has_bias()};
}

Output make_output(const Problem& problem, const KernelShape& shape) {
  constexpr std::int64_t kL2Bytes = 50 << 20;
  const Matrix& out = problem.out;
  // The width is held to 16 bytes too, so that no row ends inside a 16-byte write.
  const bool octets = size_of(out.dtype) == 2 && plan::has_copyable_rows(out) &&
                      out.cols % 8 == 0 && problem.addend.data == nullptr;
  const bool by_tma = octets && !(shape.swapped && shape.splits());
  const Box box = shape.swapped ? Box{kBoxTokens, kMmaRows} : Box{kWarpRows, subtile_cols(shape)};
  return {Destination::of(problem), octets, out.rows * out.cols * size_of(out.dtype) > kL2Bytes,
          by_tma ? make_tensor_map(out, box) : CUtensorMap{}};
}

Params make_params(const Problem& problem, const Launch& launch) {
  const bool scales_once = problem.b.block.cols >= problem.k();
  return {.ring = {launch.layout(), launch.sharers(),
                   !scales_once || problem.b.group_scales.data != nullptr},
          .factors = make_factors(problem, scales_once),
          .weights = make_weights(problem, launch),
          .records = launch.records,
          .scales = make_scales(problem, launch.shape()),
          .output = make_output(problem, launch.shape())};
}

/// The blocks of K in which the whole grid loads about so many bytes of weights.
int blocks_in(int bytes, const Launch& launch) {
  const KernelShape& shape = launch.shape();
  const std::int64_t own =
      shape.channels * shape.weight_row_bytes() / (launch.multicast == Multicast::weights ? 2 : 1);
  return std::max(1, static_cast<int>(bytes / (own * launch.blocks)));
}

/// About what memory delivers between one kernel's last load and the next one's first. More is
/// usually slower, and would hold up a token that has yet to be quantised.
int prefetch_blocks(const Launch& launch) {
  return blocks_in(launch.quantizes() ? 2'000'000 : 4'000'000, launch);
}

/// Any more would hold up the tokens, which are loaded after them. But where SMs have several
/// tiles each, the preceding kernel's blocks end over a longer time.
int preload_blocks(const Launch& launch, int sms) {
  constexpr int kLeast = 2;
  const bool several_each = launch.grid.paired_tiles(launch.multicast) * launch.split > sms;
  return std::min(several_each ? blocks_in(9'000'000, launch) : kLeast, launch.stages);
}

/// The store warp pauses after a warp's rows, for a quarter of the time that they took to multiply.
/// A sleep can last twice as long as was asked.
int pause_ns(const Launch& launch, const Params& params) {
  constexpr std::int64_t kProductsPerNs = 26'000;
  constexpr std::int64_t kLongest = 500;
  const KernelShape& shape = launch.shape();
  if (!params.output.aligned_octets || params.ring.layout.buffers < subtile_count(shape)) return 0;
  const auto products =
      std::int64_t{launch.grid.k_blocks} * shape.depth * kWarpRows * shape.channels;
  return static_cast<int>(std::min(ceil_div(products, kProductsPerNs), kLongest));
}

DenseParams dense_params(const Problem& problem, const Launch& launch, const Queue& queue) {
  const KernelShape& shape = launch.shape();
  const Params common = make_params(problem, launch);
  const int sms = target_of(queue.device.index(), false).sm_count;
  return {common,
          shape.quantizes ? Operand{}
                          : make_operand(problem.a.codes, token_lines(shape), shape.tokens,
                                         launch.multicast == Multicast::tokens),
          problem.a.source,
          {launch.grid, launch.multicast, launch.blocks},
          {launch.grid, launch.split},
          problem.constant_weights ? preload_blocks(launch, sms) : 0,
          prefetch_blocks(launch),
          launch.grid.token_tiles <= (launch.multicast == Multicast::weights ? 2 : 1),
          pause_ns(launch, common)};
}

GroupedParams grouped_params(const Problem& problem, const Launch& launch, const Queue& queue) {
  GroupedParams params{make_params(problem, launch),
                       {},
                       launch.schedule(problem.table()),
                       queue.workspace,
                       reinterpret_cast<float*>(queue.workspace + launch.counter_bytes())};
  for (int i = 0; i < kTokenBoxCount; ++i) {
    params.token_boxes[i] =
        make_tensor_map(problem.a.codes, {token_box_rows(i), token_lines(launch.shape()).cols});
  }
  return params;
}

/// The parameters are made outside the visit, whose body is compiled once for every kernel.
template <class KernelParams>
void start(const KernelParams& params, const Launch& launch, const Queue& queue) {
  const LaunchShape shape{.blocks = launch.blocks,
                          .threads = launch.shape().threads(),
                          .cluster = launch.cluster(),
                          .shared_bytes = params.ring.layout.bytes,
                          .overlaps = queue.overlaps};
  with_kernel(launch.kernel, [&]<int kIndex>(std::integral_constant<int, kIndex>) {
    constexpr format::Operands kPair = kKernels[kIndex].operands;
    constexpr bool kGrouped = kKernels[kIndex].family == Family::grouped;
    if constexpr (kGrouped == std::is_same_v<KernelParams, GroupedParams>) {
      launch_kernel<kPair.weights, kPair.tokens>(kIndex, params, shape, queue);
    }
  });
}

void run(const Problem& problem, const Launch& launch, const Queue& queue) {
  if (launch.shape().family == Family::grouped) {
    start(grouped_params(problem, launch, queue), launch, queue);
  } else {
    start(dense_params(problem, launch, queue), launch, queue);
  }
}

}  // namespace
}  // namespace sm90

void launch_matmul(const Problem& problem, const plan::sm90::Launch& launch, const Queue& queue) {
  sm90::run(problem, launch, queue);
}

}  // namespace octavo::gpu

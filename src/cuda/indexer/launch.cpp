// Chooses a scoring kernel, and makes its parameters.
#include <algorithm>
#include <bit>

#include "cuda/backend.hpp"
#include "cuda/indexer/params.hpp"
#include "cuda/runtime/tensor_map.hpp"

namespace octavo::gpu {
namespace scoring {
namespace {

Params params_of(const ScoreStep& step, int fewest_rows, int most_rows) {
  const int tokens = step.ranges.tokens();
  const auto rows = static_cast<int>(
      std::bit_ceil(static_cast<unsigned>(std::clamp(tokens, fewest_rows, most_rows))));
  return {step, rows, Divisor(ceil_div(tokens, rows))};
}

/// Whether TMA can bring the keys, and their scales, in boxes that no page cuts.
bool has_boxes(const KeyTable& keys) {
  return has_aligned_rows(keys.scales, kCodeAlignment) &&
         (keys.block_table.data == nullptr || keys.keys.value() % (kTileKeys / 2) == 0);
}

/// Boxes reach beyond narrow keys and few heads, where TMA supplies zeros.
Sm90Params sm90_params_of(const ScoreStep& step, int heads) {
  const KeyTable& keys = step.keys;
  const ConstMatrix& queries = step.queries.codes;
  const bool has_whole_tiles =
      keys.block_table.data == nullptr || keys.keys.value() % kTileKeys == 0;
  const int box_keys = has_whole_tiles ? kTileKeys : kTileKeys / 2;
  // The two ways round differently, so the choice must not depend on the number of rows.
  const bool splits_relu = keys.block_table.data == nullptr && !step.batch_invariant;
  const Params params = splits_relu ? params_of(step, kTallestGroup, kTallestGroup)
                                    : params_of(step, kFewestColumns / heads, kMostColumns / heads);
  const Box query_box = is_woven(params.group_rows)
                            ? Box{.rows = 2, .cols = kMostWidth, .matrices = kWovenRows}
                            : Box{heads, kMostWidth};
  return {params,
          splits_relu,
          box_keys,
          make_tensor_map(slice_rows(queries, 0, step.heads()), query_box,
                          {step.ranges.rows(), step.heads() * queries.row_stride}),
          make_tensor_map(keys.codes, {box_keys, kMostWidth}, {keys.count(), keys.stride}),
          make_tensor_map(keys.scales, {.rows = 1, .cols = box_keys, .swizzled = false})};
}

}  // namespace
}  // namespace scoring

void run(const indexer::ScoreStep& step, const Context& context) {
  using namespace scoring;
  const DeviceScope device(context.device_index);
  const int heads = step.heads() <= kFewHeads ? kFewHeads : kMostHeads;
  if (step.backend == Backend::sm90 && has_boxes(step.keys)) {
    launch_sm90(sm90_params_of(step, heads), heads, device, context.stream);
  } else {
    launch_sm80(params_of(step, 1, kTallestGroup), heads, device, context.stream);
  }
}

}  // namespace octavo::gpu

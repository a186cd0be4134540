#include "ops/indexer_checks.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <variant>
#include <vector>

#include "ops/host_indices.hpp"
#include "ops/quantize.hpp"

namespace octavo::indexer {
namespace {

using ops::Name;
using ops::refuse;

constexpr int kScaleBytes = size_of(DType::fp32);

void check_width(const Name& name, std::int64_t width) {
  if (width < 1 || width > kMostWidth || width % kCodeAlignment != 0) {
    refuse(name, "expected a width that is a multiple of ", kCodeAlignment, " up to ", kMostWidth,
           ", got ", width);
  }
}

void check_codes(const Name& name, const ConstMatrix& codes) {
  ops::check_typed(name, codes, DType::fp8);
  check_width(name, codes.cols);
  if (codes.rows > 0 && (!has_aligned_rows(codes, kCodeAlignment) || codes.row_stride <= 0)) {
    refuse(name, "expected contiguous rows that start on rising multiples of ", kCodeAlignment,
           " bytes, got strides [", codes.row_stride, ", ", codes.col_stride, "] from ",
           codes.data);
  }
}

void check_list(const Name& name, const ConstMatrix& indices, std::int64_t length) {
  ops::check_indices(name, indices);
  ops::check_shape(name, indices, 1, length);
}

/// A row of bytes for each page.
template <class Memory>
ConstMatrix bytes_of(const BasicPages<Memory>& pages) {
  return {pages.codes.data, DType::fp8, pages.count(),
          pages.codes.rows * (pages.width() + kScaleBytes), pages.stride};
}

template <class Memory>
BasicPages<Memory> check_cache(const BasicCache<Memory>& cache) {
  check_width({"cache"}, cache.width);
  constexpr std::int64_t kMostPageKeys = 1 << 20;
  if (cache.page_keys < 1 || cache.page_keys > kMostPageKeys) {
    refuse({"cache"}, "expected pages of 1 to ", kMostPageKeys, " keys, got ", cache.page_keys);
  }
  const std::int64_t page_bytes = cache.page_keys * (cache.width + kScaleBytes);
  const BasicMatrix<Memory> bytes{
      cache.data, DType::fp8, cache.pages, page_bytes,
      cache.pages > 1 ? cache.page_stride : round_up(page_bytes, kCodeAlignment)};
  ops::check_view({"cache"}, bytes);
  if (!has_aligned_rows(bytes, kCodeAlignment) || bytes.row_stride < page_bytes) {
    refuse({"cache"}, "expected pages that start on multiples of ", kCodeAlignment,
           " bytes and are at least ", page_bytes, " apart, got a stride of ", cache.page_stride,
           " from ", cache.data);
  }
  Memory* scales = cache.pages > 0 ? address_of(bytes, 0, cache.page_keys * cache.width) : nullptr;
  return {{cache.data, DType::fp8, cache.page_keys, cache.width},
          bytes.row_stride,
          {scales, DType::fp32, cache.pages, cache.page_keys, bytes.row_stride / kScaleBytes},
          Divisor(static_cast<int>(cache.page_keys))};
}

KeyTable check_table(const ConstCache& cache, const ConstMatrix& block_table) {
  const auto pages = check_cache(cache);
  ops::check_indices({"block_table"}, block_table);
  const std::int64_t positions = cache.pages > 0 ? block_table.cols * cache.page_keys : 0;
  return {pages, block_table, clamp_index(positions, kMostKeys)};
}

std::pair<KeyTable, Ranges> check_keys(const RaggedKeys& keys, std::int64_t rows) {
  check_codes({"keys", "codes"}, keys.codes);
  if (keys.codes.rows > kMostKeys) {
    refuse({"keys", "codes"}, "expected at most 2^30 keys, got ", keys.codes.rows);
  }
  const auto count = static_cast<int>(keys.codes.rows);
  ops::check_typed({"keys", "scales"}, keys.scales, DType::fp32);
  ops::check_shape({"keys", "scales"}, keys.scales, count, 1);
  check_list({"starts"}, keys.starts, rows);
  check_list({"ends"}, keys.ends, rows);
  ConstMatrix scales = transposed(keys.scales);
  scales.row_stride = round_up(count, kCodeAlignment);  // Never used, but TMA checks it.
  return {{{keys.codes, 0, scales, Divisor(std::max(count, 1))}, {}, count},
          {keys.starts, keys.ends, false, count, count}};
}

std::pair<KeyTable, Ranges> check_keys(const PagedKeys& keys, std::int64_t rows) {
  const KeyTable table = check_table(keys.cache, keys.block_table);
  const std::int64_t requests = keys.block_table.rows;
  const std::int64_t tokens = requests > 0 ? rows / requests : keys.lengths.cols;
  if (requests * tokens != rows) {
    refuse({"block_table"}, "expected requests that share the ", rows, " rows equally, got ",
           requests);
  }
  ConstMatrix ends = keys.lengths;
  const bool is_causal = ends.cols == 1;
  ops::check_indices({"lengths"}, ends);
  ops::check_shape({"lengths"}, ends, requests, is_causal ? 1 : tokens);
  if (is_causal) ends = {ends.data, ends.dtype, requests, tokens, ends.row_stride, 0};
  return {table, {{}, ends, is_causal, table.capacity, table.capacity}};
}

/// The table is in host memory.
void check_pages(const Name& name, const KeyTable& keys, int request, std::int64_t length) {
  if (length > keys.capacity) {
    refuse(name, "expected at most the ", keys.capacity,
           " keys that block_table and cache have room for, but request ", request, " has ",
           length);
  }
  for (std::int64_t entry = 0; entry * keys.keys.value() < length; ++entry) {
    const std::int64_t page = load_index(keys.block_table, request, entry);
    if (page < 0 || page >= keys.count()) {
      refuse({"block_table"}, "expected one of ", keys.count(), " pages, got ", page, " at [",
             request, ", ", entry, "]");
    }
  }
}

}  // namespace

ScoreStep check_scoring(const Queries& queries, const Keys& keys) {
  const ConstMatrix& weights = queries.weights;
  ops::check_floats({"weights"}, weights);
  if (weights.cols < 1 || weights.cols > kMostHeads) {
    refuse({"weights"}, "expected 1 to ", kMostHeads, " heads, got ", weights.cols);
  }
  check_codes({"q"}, queries.codes);
  const auto [table, ranges] =
      std::visit([&](const auto& known) { return check_keys(known, weights.rows); }, keys);
  if (queries.codes.cols != table.width()) {
    refuse({"q"}, "expected heads of width ", table.width(), " like the keys, got ",
           queries.codes.cols);
  }
  ops::check_shape({"q"}, queries.codes, weights.rows * weights.cols, table.width());
  return {.queries = queries, .keys = table, .ranges = ranges, .out = {}};
}

void check_apart(const Name& name, const ConstMatrix& out, const ScoreStep& step) {
  const KeyTable& keys = step.keys;
  ops::check_writable(name, out,
                      {{{"q"}, step.queries.codes}, {{"weights"}, step.queries.weights}});
  if (step.ranges.starts.data != nullptr) {
    ops::check_writable(name, out,
                        {{{"keys", "codes"}, keys.codes},
                         {{"keys", "scales"}, keys.scales},
                         {{"starts"}, step.ranges.starts},
                         {{"ends"}, step.ranges.ends}});
  } else {
    ops::check_writable(name, out,
                        {{{"cache"}, bytes_of(keys)},
                         {{"block_table"}, keys.block_table},
                         {{"lengths"}, step.ranges.ends}});
  }
}

StoreStep check_storing(const ConstMatrix& keys, const ConstMatrix& slots, const Cache& cache,
                        const QuantizeOptions& options) {
  const Pages pages = check_cache(cache);
  ops::check_floats({"keys"}, keys);
  ops::check_shape({"keys"}, keys, keys.rows, cache.width);
  check_list({"slots"}, slots, keys.rows);
  ops::check_floor(options.floor);
  ops::check_writable({"cache"}, bytes_of(pages), {{{"keys"}, keys}, {{"slots"}, slots}});
  return {keys, slots, pages, options};
}

GatherStep check_gathering(const ConstCache& cache, const ConstMatrix& block_table,
                           const ConstMatrix& offsets, const Matrix& codes, const Matrix& scales) {
  const KeyTable keys = check_table(cache, block_table);
  check_list({"offsets"}, offsets, block_table.rows + 1);
  check_codes({"out", "codes"}, codes);
  ops::check_shape({"out", "codes"}, codes, codes.rows, cache.width);
  ops::check_typed({"out", "scales"}, scales, DType::fp32);
  ops::check_shape({"out", "scales"}, scales, codes.rows, 1);
  for (const auto& [name, out] :
       {ops::NamedMatrix{{"out", "codes"}, codes}, ops::NamedMatrix{{"out", "scales"}, scales}}) {
    ops::check_writable(
        name, out,
        {{{"cache"}, bytes_of(keys)}, {{"block_table"}, block_table}, {{"offsets"}, offsets}});
  }
  ops::check_writable({"out", "scales"}, scales, {{{"out", "codes"}, codes}});
  return {keys, offsets, codes, scales};
}

void check_values(ScoreStep step, const Context& context) {
  if (step.ranges.starts.data != nullptr) return;
  ConstMatrix& lengths = step.ranges.ends;
  ops::HostIndices host(context);
  if (!host.bring({&lengths, &step.keys.block_table})) return;
  for (int request = 0; request < lengths.rows; ++request) {
    std::int64_t longest = 0;
    for (int token = 0; token < lengths.cols; ++token) {
      longest = std::max(longest, load_index(lengths, request, token));
    }
    check_pages({"lengths"}, step.keys, request, longest);
  }
}

void check_values(StoreStep step, const Context& context) {
  ops::HostIndices host(context);
  if (!host.bring({&step.slots})) return;
  std::vector<std::int64_t> used;
  for (int row = 0; row < step.slots.cols; ++row) {
    const std::int64_t slot = load_index(step.slots, 0, row);
    if (slot >= step.pages.slots()) {
      refuse({"slots"}, "expected one of the cache's ", step.pages.slots(),
             " slots or a negative number, got ", slot, " for key ", row);
    }
    if (slot >= 0) used.push_back(slot);
  }
  std::ranges::sort(used);
  if (const auto repeated = std::ranges::adjacent_find(used); repeated != used.end()) {
    refuse({"slots"}, "expected each slot at most once, got ", *repeated, " twice");
  }
}

void check_values(GatherStep step, const Context& context) {
  ops::HostIndices host(context);
  if (!host.bring({&step.offsets, &step.keys.block_table})) return;
  std::int64_t start = 0;
  for (int i = 0; i < step.offsets.cols; ++i) {
    const std::int64_t offset = load_index(step.offsets, 0, i);
    if (offset < start || offset > step.codes.rows) {
      refuse({"offsets"}, "expected rising values within the ", step.codes.rows,
             " rows of out, got ", offset, " at ", i);
    }
    if (i > 0) check_pages({"offsets"}, step.keys, i - 1, offset - start);
    start = offset;
  }
}

}  // namespace octavo::indexer

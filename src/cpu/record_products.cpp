#include "cpu/record_products.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "cpu/row_source.hpp"

namespace octavo::cpu {
namespace {

constexpr int kRecordsAhead = 3;  // The distance of prefetches.

Tile in_whole_strips(Tile tile) {
  tile.channels = round_up(tile.channels, kMostRecordChannels);
  return tile;
}

}  // namespace

TileLimits RecordProducts::limits(const Problem& /*problem*/) {
  return {.most_tokens = TokenPanel::kMostSpans,
          .token_step = kTokenStep,
          .most_channels = kMostTileChannels,
          .least_channels = kMostRecordChannels};
}

RecordProducts::RecordProducts(const Host& host, const Problem& problem, const Tile& largest)
    : kernels_(entry_for(host.kernels.records, problem.operands())),
      layout_(records::layout_of(problem.b)),
      panel_(kernels_.tokens, largest.tokens, problem.k()),
      words_(1),
      sums_(in_whole_strips(largest), 1) {
  words_[0].zeros.fill(0x0101'0101 * records::kSymmetricZero);
}

const TileSums<float>& RecordProducts::sum(const Problem& problem, const Tile& tile) {
  sums_.clear(tile);
  for (int k = 0; k < problem.k(); k = panel_.end()) {
    panel_.fill(problem, tile, k);
    for (int channel = 0; channel < tile.channels; channel += kernels_.strip_channels) {
      multiply_strip(problem, tile, channel);
    }
  }
  if (problem.k() > 0) finish(problem, tile);
  return sums_;
}

Rows RecordProducts::records_at(const Weights& b, At at) const {
  const std::int64_t row = at.row / records::kRows;
  const std::int64_t rows = kernels_.strip_channels / records::kRows;
  return {element<std::uint8_t>(b.codes, row, at.col / records::kCols * layout_.bytes()),
          b.codes.row_stride, static_cast<int>(std::min(rows, b.codes.rows - row))};
}

void RecordProducts::multiply_strip(const Problem& problem, const Tile& tile, int channel) {
  const std::int64_t n = tile.first_channel + channel;
  const int end = round_up(panel_.end(), records::kCols);
  const At after = panel_.strip_after(problem, tile, channel + kernels_.strip_channels);
  const auto records_ahead = [&](int k, int count) {
    const int col = k + std::min(count * records::kCols, end - panel_.first());
    if (col < end) return records_at(problem.b, {n, col});
    const auto wrapped = std::min<std::int64_t>(after.col + col - end, problem.k() - 1);
    return records_at(problem.b, {after.row, wrapped});
  };
  const TokenSpan* tokens = panel_.data();
  for (const Span& span : panel_.spans()) {
    for (int col = 0; col < span.cols(); col += records::kCols) {
      const int k = span.first() + col;
      const Rows upcoming = records_ahead(k, kRecordsAhead);
      kernels_.read({records_at(problem.b, {n, k}), upcoming, layout_}, words_[0]);
      kernels_.multiply(
          {.weights = words_.data(),
           .upcoming = upcoming,
           .next = records_ahead(k, 1),
           .tokens = tokens,
           .token_count = tile.tokens,
           .first_col = col,
           .slices = std::min(records::kCols, span.cols() - col) / kSliceCols,
           .log_group_slices = std::countr_zero<unsigned>(kRecordSlices) - layout_.log_groups,
           .sums = sums_.at(0, channel),
           .sums_stride = sums_.stride()});
    }
    tokens += tile.tokens;
  }
}

/// Parts the pairs, and applies the scales that cover all of K.
void RecordProducts::finish(const Problem& problem, const Tile& tile) {
  using Values = std::array<float, records::kRows>;
  const float unit = kernels_.unit;
  for (int first = 0; first < tile.channels; first += records::kRows) {
    Values scales{};
    for (int i = 0; i < std::min(records::kRows, tile.channels - first); ++i) {
      scales[i] = *element<float>(problem.b.scales, tile.first_channel + first + i, 0);
    }
    for (int token = 0; token < tile.tokens; ++token) {
      const float token_scale = RowScales(problem.a, tile.first_token + token)[0];
      float* const sums = sums_.at(token, first);
      Values parted;
      for (std::size_t pair = 0; pair < records::kPairs; ++pair) {
        parted[pair] = sums[2 * pair];
        parted[pair + records::kPairs] = sums[2 * pair + 1];
      }
      for (int i = 0; i < records::kRows; ++i)
        sums[i] = parted[i] * unit * (scales[i] * token_scale);
    }
  }
}

}  // namespace octavo::cpu

#include "cpu/vector_products.hpp"

#include <algorithm>
#include <cstddef>

#include "cpu/packed_strip.hpp"

namespace octavo::cpu {
namespace {

using qserve::kGroupCols;
using qserve::kPackSide;

static_assert(kTileChannelStep % kPackSide == 0);

constexpr int kPanelSpans = 72;  // 300 KB in fp32.
constexpr int kTokenStep = 12;   // Whole batches of the inner loops, or nearly.
constexpr int kTileChannels = 256;

}  // namespace

VectorFp8Products::Span::Span(int first, int k, int block_cols)
    : segment_cols(round_up(std::min(block_cols, kSegmentCols), kSegmentAlignment)), end(first) {
  for (; size < kSpanSegments && end < k; ++size) {
    segments.at(size) = segment_at(end, k, block_cols);
    end = segments.at(size).end();
  }
}

TileLimits VectorFp8Products::limits(const Problem& /*problem*/) {
  return {kPanelSpans, kTokenStep, kTileChannels};
}

VectorFp8Products::VectorFp8Products(const Host& host, const Problem& problem, const Tile& largest)
    : kernels_(host.kernels.fp8),
      panel_spans_(std::min(largest.tokens * ceil_div(problem.k(), kSpanCols), kPanelSpans)),
      wide_(kStripChannels + panel_spans_),
      sums_(largest, 1) {}

const TileSums<float>& VectorFp8Products::sum(const Problem& problem, const Tile& tile) {
  sums_.clear(tile);
  for (int k = 0; k < problem.k(); k = spans_.back().end) {
    widen_panel(problem.a, tile, k);
    for (int channel = 0; channel < tile.channels; channel += kStripChannels) {
      multiply_strip(problem.b, tile, channel);
    }
  }
  return sums_;
}

/// The row's own memory if it needs neither gathering nor padding.
const std::uint8_t* VectorFp8Products::codes_of(const ConstMatrix& codes, int row,
                                                const Span& span) {
  if (codes.col_stride == 1 && !span.needs_padding()) {
    return element<std::uint8_t>(codes, row, span.segments[0].first);
  }
  std::uint8_t* place = gathered_.data();
  for (const auto& [block, first, count] : std::span(span.segments).first(span.size)) {
    const std::uint8_t* source = element<std::uint8_t>(codes, row, first);
    if (const std::int64_t stride = codes.col_stride; stride == 1) {
      std::copy_n(source, count, place);
    } else {
      for (int i = 0; i < count; ++i) place[i] = source[i * stride];
    }
    std::fill(place + count, place + span.segment_cols, 0);
    place += span.segment_cols;
  }
  return gathered_.data();
}

void VectorFp8Products::read_scales(const ConstQuantized& operand, int row, const Span& span,
                                    WideSpan& out) {
  const int block_row = row / static_cast<int>(operand.block.rows);
  // Those past the last segment repeat the first block's, and are not used.
  for (int i = 0; i < kSpanSegments; ++i) {
    out.scales.at(i) = *element<float>(operand.scales, block_row, span.segments.at(i).block);
  }
}

/// Fewer tokens make a longer panel, so that each row of weights is read in one sweep.
void VectorFp8Products::widen_panel(const ConstQuantized& a, const Tile& tile, int k) {
  spans_.clear();
  WideSpan* out = &wide_[kStripChannels];
  while (k < a.codes.cols && std::ssize(spans_) < panel_spans_ / tile.tokens) {
    const Span& span = spans_.emplace_back(k, a.codes.cols, a.block.cols);
    for (int row = tile.first_token; row < tile.first_token + tile.tokens; ++row, ++out) {
      kernels_.widen_tokens(codes_of(a.codes, row, span), span.padded_cols(), *out);
      read_scales(a, row, span, *out);
    }
    k = span.end;
  }
}

void VectorFp8Products::multiply_strip(const ConstQuantized& b, const Tile& tile, int channel) {
  const int last = static_cast<int>(b.codes.rows) - 1;
  const WideSpan* tokens = &wide_[kStripChannels];
  for (const Span& span : spans_) {
    for (int i = 0; i < kStripChannels; ++i) {
      const int row = std::min(tile.first_channel + channel + i, last);
      const std::uint8_t* codes = codes_of(b.codes, row, span);
      const int rows_ahead = codes == gathered_.data() ? 0 : std::min(kStripChannels, last - row);
      kernels_.widen_weights(codes, span.padded_cols(), codes + rows_ahead * b.codes.row_stride,
                             wide_[i]);
      read_scales(b, row, span, wide_[i]);
    }
    kernels_.multiply({.channels = wide_.data(),
                       .tokens = tokens,
                       .token_count = tile.tokens,
                       .segments = span.size,
                       .segment_cols = span.segment_cols,
                       .sums = sums_.at(0, channel),
                       .sums_stride = sums_.stride()});
    tokens += tile.tokens;
  }
}

TileLimits VectorW4A8Products::limits(const Problem& problem) {
  constexpr int kPanelCols = 128 * 1024;  // 256 KB once arranged.
  constexpr int kBatch = 8;               // Of the widest inner loop.
  const int batches = std::clamp(kPanelCols / kBatch / std::max(problem.k(), 1), 1, 12);
  return {batches * kBatch, kTokenStep, kTileChannels};
}

VectorW4A8Products::VectorW4A8Products(const Host& host, const Problem& problem,
                                       const Tile& largest)
    : kernels_(host.kernels.w4a8),
      groups_(ceil_div(problem.k(), kGroupCols)),
      tokens_(static_cast<std::size_t>(largest.tokens) * groups_),
      token_sums_(static_cast<std::size_t>(largest.tokens) * groups_),
      sums_(largest, 1) {}

const TileSums<std::int32_t>& VectorW4A8Products::sum(const Problem& problem, const Tile& tile) {
  if (groups_ == 0) {
    sums_.clear(tile);
    return sums_;
  }
  if (tile.first_token != arranged_from_) arrange(problem.a.codes, tile);
  const Weights& b = problem.b;
  for (int channel = 0; channel < tile.channels; channel += kPackSide) {
    kernels_.multiply({.weights = packed_strip(b, tile.first_channel + channel),
                       .end_of_weights = element<std::uint8_t>(b.codes, b.codes.rows, 0),
                       .groups = groups_,
                       .tokens = tokens_.data(),
                       .token_sums = token_sums_.data(),
                       .token_count = tile.tokens,
                       .sums = sums_.at(0, channel),
                       .sums_stride = sums_.stride()});
  }
  return sums_;
}

void VectorW4A8Products::arrange(const ConstMatrix& codes, const Tile& tile) {
  for (int i = 0; i < tile.tokens * groups_; ++i) {
    const int k = i % groups_ * kGroupCols;
    const std::int8_t* source = element<std::int8_t>(codes, tile.first_token + i / groups_, k);
    const int count = std::min(kGroupCols, static_cast<int>(codes.cols) - k);
    if (count == kGroupCols && codes.col_stride == 1) {
      token_sums_[i] = kernels_.arrange(source, tokens_[i]);
      continue;
    }
    std::array<std::int8_t, kGroupCols> gathered{};
    for (int j = 0; j < count; ++j) gathered.at(j) = source[j * codes.col_stride];
    token_sums_[i] = kernels_.arrange(gathered.data(), tokens_[i]);
  }
  arranged_from_ = tile.first_token;
}

}  // namespace octavo::cpu

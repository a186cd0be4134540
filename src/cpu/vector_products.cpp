#include "cpu/vector_products.hpp"

#include <algorithm>
#include <array>
#include <cstddef>

#include "cpu/packed_strip.hpp"

namespace octavo::cpu {
namespace {

using qserve::kGroupCols;
using qserve::kPackSide;

static_assert(kTileChannelStep % kPackSide == 0 && kTileChannelStep % kMostStripChannels == 0);

constexpr int kPanelSpans = 264;  // 300 KB.
constexpr int kTokenStep = 12;    // Whole batches of the inner loops, or nearly.

const DotKernels& dots_for(const Kernels& kernels, const format::Operands& operands) {
  return kernels.dots.at(static_cast<std::size_t>(operands.weights))[operands.tokens];
}

}  // namespace

template <class Sum>
TileLimits VectorDotProducts<Sum>::limits(const Problem& /*problem*/) {
  // Tiles narrow as threads share them, and a tall, narrow one would mostly widen its tokens.
  return {kPanelSpans / 2, kTokenStep, kMostTileChannels};
}

template <class Sum>
VectorDotProducts<Sum>::VectorDotProducts(const Host& host, const Problem& problem,
                                          const Tile& largest)
    : kernels_(dots_for(host.kernels, problem.operands())),
      panel_spans_(static_cast<int>(std::min<std::int64_t>(
          std::int64_t{largest.tokens} * ceil_div(problem.k(), kernels_.span_cols), kPanelSpans))),
      panel_(panel_spans_ + kSpareSpans),
      strip_(1),
      sums_(largest, 1) {}

template <class Sum>
const TileSums<Sum>& VectorDotProducts<Sum>::sum(const Problem& problem, const Tile& tile) {
  sums_.clear(tile);
  for (int k = 0; k < problem.k(); k = spans_.back().end()) {
    widen_panel(problem, tile, k);
    for (int channel = 0; channel < tile.channels; channel += kernels_.strip_channels) {
      multiply_strip(problem, tile, channel);
    }
  }
  return sums_;
}

/// Fewer tokens make a longer panel, so that each row of weights is read in one sweep.
template <class Sum>
void VectorDotProducts<Sum>::widen_panel(const Problem& problem, const Tile& tile, int k) {
  constexpr int kRowsAhead = 4;
  const RowSource tokens(problem.a);
  const auto block_cols = static_cast<int>(problem.b.block.cols);
  TokenSpan* out = panel_.data();
  spans_.clear();
  while (k < problem.k() && std::ssize(spans_) < panel_spans_ / tile.tokens) {
    const Span& span = spans_.emplace_back(k, problem.k(), block_cols, kernels_.span_cols);
    for (int row = tile.first_token; row < tile.first_token + tile.tokens; ++row, ++out) {
      if (problem.m() - row > kRowsAhead) tokens.prefetch(row + kRowsAhead, k, span.end() - k);
      const Rows token = span.rows_of(tokens, row, 1, kLineBytes, gathered_);
      kernels_.widen_tokens(token.first, span.cols(), *out);
      if constexpr (kIsScaled) {
        const RowScales scales(problem.a, row);
        std::ranges::transform(span.segments(), out->scales.begin(),
                               [&](const Segment& segment) { return scales[segment.block]; });
      }
    }
    k = span.end();
  }
}

/// After a panel's last strip comes the first of the next panel, or of the next tile.
template <class Sum>
Lookahead VectorDotProducts<Sum>::strip_after(const Problem& problem, const Tile& tile,
                                              int channel) const {
  int first = spans_.front().first();
  const int cols = spans_.back().end() - first;
  int next = channel + kernels_.strip_channels;
  if (next >= tile.channels) {
    first = spans_.back().end() % problem.k();
    if (first > 0 || next >= problem.n() - tile.first_channel) next = 0;
  }
  const RowSource weights(problem.b);
  const int neighbours = weights.has_neighbouring_cols() ? std::min(cols, problem.k() - first) : 1;
  return {weights.rows(tile.first_channel + next, kernels_.strip_channels, first),
          weights.bytes(neighbours)};
}

template <class Sum>
void VectorDotProducts<Sum>::multiply_strip(const Problem& problem, const Tile& tile, int channel) {
  const RowSource weights(problem.b);
  const int channels = kernels_.strip_channels;
  const int n = tile.first_channel + channel;
  Lookahead upcoming = strip_after(problem, tile, channel);
  std::array<RowScales, kMostStripChannels> scales;
  for (int i = 0; kIsScaled && i < std::min(channels, problem.n() - n); ++i) {
    scales.at(i) = {problem.b, n + i};
  }
  const TokenSpan* tokens = panel_.data();
  for (const Span& span : spans_) {
    const Rows codes = span.rows_of(weights, n, channels, kLaneCodes, gathered_);
    kernels_.widen_weights(codes, span.cols(), strip_[0], upcoming);
    for (std::size_t i = 0; kIsScaled && i < span.segments().size(); ++i) {
      const int block = span.segments()[i].block;
      for (int c = 0; c < channels; ++c) strip_[0].scales[i][c] = scales[c][block];
    }
    kernels_.multiply({.weights = strip_.data(),
                       .tokens = tokens,
                       .token_count = tile.tokens,
                       .cols = span.cols(),
                       .segment_cols = span.segment_cols(),
                       .sums = sums_.at(0, channel),
                       .sums_stride = sums_.stride()});
    tokens += tile.tokens;
  }
}

template class VectorDotProducts<float>;
template class VectorDotProducts<std::int32_t>;

TileLimits VectorW4A8Products::limits(const Problem& problem) {
  constexpr int kPanelCols = 128 * 1024;  // 256 KB once arranged.
  constexpr int kTileChannels = 256;
  constexpr int kBatch = 8;  // Of the widest inner loop.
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
  const std::pair source(&problem, tile.first_token);
  if (std::exchange(arranged_, source) != source) arrange(problem.a.codes, tile);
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
}

}  // namespace octavo::cpu

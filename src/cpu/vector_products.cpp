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

}  // namespace

template <class Sum>
TileLimits VectorDotProducts<Sum>::limits(const Problem& /*problem*/) {
  // Tiles narrow as threads share them, and a tall, narrow one would mostly widen its tokens.
  return {TokenPanel::kMostSpans / 2, kTokenStep, kMostTileChannels};
}

template <class Sum>
VectorDotProducts<Sum>::VectorDotProducts(const Host& host, const Problem& problem,
                                          const Tile& largest)
    : kernels_(entry_for(host.kernels.dots, problem.operands())),
      panel_(kernels_.tokens, largest.tokens, problem.k()),
      strip_(1),
      sums_(largest, 1) {}

template <class Sum>
const TileSums<Sum>& VectorDotProducts<Sum>::sum(const Problem& problem, const Tile& tile) {
  sums_.clear(tile);
  for (int k = 0; k < problem.k(); k = panel_.end()) {
    panel_.fill(problem, tile, k);
    for (int channel = 0; channel < tile.channels; channel += kernels_.strip_channels) {
      multiply_strip(problem, tile, channel);
    }
  }
  return sums_;
}

template <class Sum>
Lookahead VectorDotProducts<Sum>::strip_after(const Problem& problem, const Tile& tile,
                                              int channel) const {
  const At next = panel_.strip_after(problem, tile, channel + kernels_.strip_channels);
  const auto first = static_cast<int>(next.col);
  const int cols = panel_.end() - panel_.first();
  const RowSource weights(problem.b);
  const int neighbours = weights.has_neighbouring_cols() ? std::min(cols, problem.k() - first) : 1;
  return {weights.rows(static_cast<int>(next.row), kernels_.strip_channels, first),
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
  for (const Span& span : panel_.spans()) {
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

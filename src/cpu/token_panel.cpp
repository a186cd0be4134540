#include "cpu/token_panel.hpp"

#include <algorithm>

#include "cpu/row_source.hpp"

namespace octavo::cpu {

TokenPanel::TokenPanel(const TokenKernels& kernels, int most_tokens, int k)
    : kernels_(kernels),
      capacity_(static_cast<int>(std::min<std::int64_t>(
          std::int64_t{most_tokens} * ceil_div(k, kernels.span_cols), kMostSpans))),
      tokens_(capacity_ + kSpareSpans) {}

void TokenPanel::fill(const Problem& problem, const Tile& tile, int k) {
  constexpr int kRowsAhead = 4;
  const RowSource tokens(problem.a);
  const auto block_cols = static_cast<int>(problem.b.block.cols);
  const bool is_scaled = !problem.operands().has_exact_sums();
  TokenSpan* out = tokens_.data();
  spans_.clear();
  while (k < problem.k() && std::ssize(spans_) < capacity_ / tile.tokens) {
    const Span& span = spans_.emplace_back(k, problem.k(), block_cols, kernels_.span_cols);
    for (int row = tile.first_token; row < tile.first_token + tile.tokens; ++row, ++out) {
      if (problem.m() - row > kRowsAhead) tokens.prefetch(row + kRowsAhead, k, span.end() - k);
      const Rows token = span.rows_of(tokens, row, 1, kLineBytes, gathered_);
      kernels_.widen(token.first, span.cols(), *out);
      if (is_scaled) {
        const RowScales scales(problem.a, row);
        std::ranges::transform(span.segments(), out->scales.begin(),
                               [&](const Segment& segment) { return scales[segment.block]; });
      }
    }
    k = span.end();
  }
}

At TokenPanel::strip_after(const Problem& problem, const Tile& tile, int end_channel) const {
  const std::int64_t next = std::int64_t{tile.first_channel} + end_channel;
  if (end_channel < tile.channels) return {next, first()};
  const int col = end() % problem.k();
  return {col == 0 && next < problem.n() ? next : tile.first_channel, col};
}

}  // namespace octavo::cpu

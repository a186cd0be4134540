// The FP8 matmul's blocking. A panel of widened tokens stays in L2, and each strip of weights is
// widened into L1 as its turn comes.
#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"
#include "cpu/tiles.hpp"

namespace octavo::cpu {
namespace {

constexpr int kPanelSpans = 72;  // 300 KB in fp32.

/// Where a span's segments lie.
struct Span {
  struct Segment {
    int block;
    int first;
    int count;
  };

  /// The span that starts at `first`, which is the end of the one before.
  Span(int first, int k, int block_cols)
      : segment_cols(round_up(std::min(block_cols, kSegmentCols), kSegmentAlignment)), end(first) {
    for (; size < kSpanSegments && end < k; ++size) {
      const int count = std::min({kSegmentCols, block_cols - end % block_cols, k - end});
      segments.at(size) = {end / block_cols, end, count};
      end += count;
    }
  }

  int padded_cols() const { return size * segment_cols; }
  bool needs_padding() const { return end - segments[0].first < padded_cols(); }

  std::array<Segment, kSpanSegments> segments{};
  int size = 0;
  int segment_cols;
  int end;
};

/// One thread's scratch memory, and its way through a tile.
class Worker {
 public:
  Worker(const Kernels& kernels, int most_tokens, int panel_spans)
      : kernels_(kernels),
        panel_spans_(panel_spans),
        wide_(kStripChannels + panel_spans),
        sums_(static_cast<std::size_t>(most_tokens) * kSumsStride) {}

  void compute(const MatmulProblem& problem, const Tile& tile) {
    std::fill_n(sums_.begin(), tile.tokens * kSumsStride, 0.0F);
    for (int k = 0; k < problem.k(); k = spans_.back().end) {
      widen_panel(problem.a, tile, k);
      for (int channel = 0; channel < tile.channels; channel += kStripChannels) {
        multiply_strip(problem.b, tile, channel);
      }
    }
    store(problem, tile);
  }

 private:
  static constexpr std::ptrdiff_t kSumsStride = kMostTileChannels + 16;  // Spreads rows over sets.

  /// The row's own memory if it needs neither gathering nor padding.
  const std::uint8_t* codes_of(const ConstMatrix& codes, int row, const Span& span) {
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

  static void read_scales(const ConstQuantized& operand, int row, const Span& span, WideSpan& out) {
    const int block_row = row / static_cast<int>(operand.block.rows);
    // Those past the last segment repeat the first block's, and are not used.
    for (int i = 0; i < kSpanSegments; ++i) {
      out.scales.at(i) = *element<float>(operand.scales, block_row, span.segments.at(i).block);
    }
  }

  /// Fewer tokens make a longer panel, so that each row of weights is read in one sweep.
  void widen_panel(const ConstQuantized& a, const Tile& tile, int k) {
    spans_.clear();
    WideSpan* out = &wide_[kStripChannels];
    while (k < a.codes.cols && std::ssize(spans_) < panel_spans_ / tile.tokens) {
      const Span& span = spans_.emplace_back(k, a.codes.cols, a.block.cols);
      for (int row = tile.first_token; row < tile.first_token + tile.tokens; ++row, ++out) {
        kernels_.fp8.widen_tokens(codes_of(a.codes, row, span), span.padded_cols(), *out);
        read_scales(a, row, span, *out);
      }
      k = span.end;
    }
  }

  void multiply_strip(const ConstQuantized& b, const Tile& tile, int channel) {
    const int last = static_cast<int>(b.codes.rows) - 1;
    const WideSpan* tokens = &wide_[kStripChannels];
    for (const Span& span : spans_) {
      for (int i = 0; i < kStripChannels; ++i) {
        const int row = std::min(tile.first_channel + channel + i, last);
        const std::uint8_t* codes = codes_of(b.codes, row, span);
        const int rows_ahead = codes == gathered_.data() ? 0 : std::min(kStripChannels, last - row);
        kernels_.fp8.widen_weights(codes, span.padded_cols(),
                                   codes + rows_ahead * b.codes.row_stride, wide_[i]);
        read_scales(b, row, span, wide_[i]);
      }
      kernels_.fp8.multiply({.channels = wide_.data(),
                             .tokens = tokens,
                             .token_count = tile.tokens,
                             .segments = span.size,
                             .segment_cols = span.segment_cols,
                             .sums = &sums_[channel],
                             .sums_stride = kSumsStride});
      tokens += tile.tokens;
    }
  }

  void store(const MatmulProblem& problem, const Tile& tile) {
    std::array<float, kMostTileChannels> biases{};
    if (problem.has_bias()) {
      kernels_.rows.load(problem.bias, {0, tile.first_channel},
                         std::span(biases).first(tile.channels));
    }
    for (int token = 0; token < tile.tokens; ++token) {
      const auto results = std::span(sums_).subspan(token * kSumsStride, tile.channels);
      std::ranges::transform(results, biases, results.begin(), std::plus());
      kernels_.rows.store(problem.out, {tile.first_token + token, tile.first_channel}, results);
    }
  }

  const Kernels& kernels_;
  int panel_spans_;
  std::vector<WideSpan> wide_;  ///< The strip, and then the panel.
  std::vector<float> sums_;
  std::vector<Span> spans_;
  std::array<std::uint8_t, kSpanCols> gathered_{};
};

}  // namespace

void matmul(std::span<const MatmulProblem> problems, const Host& host) {
  if (problems.empty()) return;
  const std::int64_t wanted =
      ceil_div(kTilesPerThread * host.executor.threads(), std::ssize(problems));
  std::vector<Tiles> tiles;
  std::vector<std::int64_t> starts = {0};
  int most_tokens = 0;
  for (const MatmulProblem& problem : problems) {
    tiles.emplace_back(problem.m(), problem.n(), problem.k(), kPanelSpans, wanted);
    starts.push_back(starts.back() + tiles.back().count());
    most_tokens = std::max(most_tokens, tiles.back()[0].tokens);
  }
  const std::int64_t spans = std::int64_t{most_tokens} * ceil_div(problems[0].k(), kSpanCols);
  const auto panel_spans = static_cast<int>(std::min<std::int64_t>(spans, kPanelSpans));

  share_out(host.executor, starts.back(), [&](Tasks& tasks) {
    Worker worker(host.kernels, most_tokens, panel_spans);
    std::size_t part = 0;
    while (const auto task = tasks.next()) {
      while (*task >= starts[part + 1]) ++part;
      worker.compute(problems[part], tiles[part][*task - starts[part]]);
    }
  });
}

}  // namespace octavo::cpu

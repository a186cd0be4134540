#include "cpu/amx_products.hpp"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "cpu/packed_strip.hpp"
#include "cpu/row_source.hpp"

namespace octavo::cpu {
namespace {

using amx::kSegmentCols;
using amx::kSide;

static_assert(kTileChannelStep % amx::kStripChannels == 0);

constexpr int kPassTokens = 2 * kSide;
constexpr int kPanelSquares = 1024;   // 1 MB: half of L2.
constexpr int kBf16TileTokens = 128;  // Each segment adds to a strip's sums, which then fit L1.
constexpr int kInt8TileTokens = 256;

int bands_of(int tokens) { return tokens <= kSide ? 1 : round_up(tokens, kPassTokens) / kSide; }
int token_step(const Tile& largest) { return largest.tokens <= kSide ? kSide : kPassTokens; }

/// Exact, unless the last block is short.
std::int64_t segments_in(int k, int block_cols) {
  return std::int64_t{ceil_div(k, block_cols)} * ceil_div(block_cols, kSegmentCols);
}

/// A tile of several panels must fill them all again, which only many channels repay.
TileLimits limits_of(int most_tokens, int m, std::int64_t band_squares) {
  const bool fits = bands_of(std::min(m, most_tokens)) * band_squares <= kPanelSquares;
  TileLimits limits{most_tokens, kPassTokens, kMostTileChannels};
  if (!fits) limits.tiles_per_thread /= 2;
  return limits;
}

/// Up to `rows` rows over some segments: the matrix's own memory, unless they must be gathered.
Rows rows_of(const RowSource& source, int row, int rows, std::span<const Segment> segments,
             std::vector<std::uint8_t>& gathered) {
  const int first = segments.front().first;
  const Rows stored = source.rows(row, rows, first);
  if (source.has_neighbouring_cols()) return stored;
  const int cols = segments.back().end() - first;
  gathered.resize(stored.count * source.bytes(cols));
  source.gather(row, rows, first, cols, gathered.data(), source.bytes(cols));
  return {gathered.data(), source.bytes(cols), stored.count};
}

/// The next strip's first channel, or this one's if it is the last.
int channel_after(int n, const Weights& b) {
  return b.rows - n > amx::kStripChannels ? n + amx::kStripChannels : n;
}

template <class Sum>
amx::Strip<amx::RowStrip, Sum> row_strip(const Weights& b, int n, const amx::Panel& panel,
                                         Sum* sums, std::ptrdiff_t sums_stride,
                                         std::vector<std::uint8_t>& gathered) {
  const RowSource source(b);
  const int col = panel.segments.front().first;
  const Rows weights = rows_of(source, n, amx::kStripChannels, panel.segments, gathered);
  const Rows upcoming = source.has_neighbouring_cols()
                            ? source.rows(channel_after(n, b), amx::kStripChannels, col)
                            : weights;
  return {{weights, col}, {upcoming, col}, sums, sums_stride};
}

const amx::FormatKernels& kernels_of(const amx::Kernels& kernels, const Weights& b) {
  return kernels.formats.at(static_cast<std::size_t>(b.format));
}

template <class T>
void transpose_squares(const amx::Kernels& kernels, const Tile& tile, TileSums<T>& sums) {
  for (int token = 0; token < tile.tokens; token += kSide) {
    for (int channel = 0; channel < tile.channels; channel += kSide) {
      kernels.transpose(sums.at(token, channel), sums.stride());
    }
  }
}

}  // namespace

AmxPanel::AmxPanel(const Format& format, int most_tokens, int k)
    : format_(format),
      capacity_(static_cast<int>(
          std::min<std::int64_t>(bands_of(most_tokens) * segments_in(k, format.block_cols),
                                 kPanelSquares / format.segment_squares))),
      squares_(static_cast<std::size_t>(capacity_) * format.segment_squares) {}

bool AmxPanel::fill(const Tokens& a, const Tile& tile, int first) {
  const Source source{&a, tile.first_token, first};
  if (std::exchange(source_, source) == source) return false;
  const auto k = static_cast<int>(a.codes.cols);
  bands_ = bands_of(tile.tokens);
  segments_.clear();
  for (int col = first; col < k && std::ssize(segments_) < capacity_ / bands_; col = end()) {
    segments_.push_back(segment_at(col, k, format_.block_cols, kSegmentCols));
  }
  const RowSource tokens(a);
  amx::Square* out = squares_.data();
  for (int token = 0; token < bands_ * kSide; token += kSide) {
    // A band that only completes a pass repeats the last token.
    const int row = tile.first_token + std::min(token, tile.tokens - 1);
    Rows band = rows_of(tokens, row, kSide, segments_, gathered_);
    for (const Segment& segment : segments_) {
      format_.arrange(band, segment.count, out);
      band.first += tokens.bytes(segment.count);
      out += format_.segment_squares;
    }
  }
  return true;
}

TileLimits AmxBf16Products::limits(const Problem& problem) {
  const auto block_cols = static_cast<int>(problem.a.block.cols);
  return limits_of(kBf16TileTokens, problem.m(),
                   segments_in(problem.k(), block_cols) * amx::kBf16Squares);
}

AmxBf16Products::AmxBf16Products(const Host& host, const Problem& problem, const Tile& largest)
    : kernels_(*host.amx),
      panel_({kernels_.arrange[problem.a.codes.dtype], amx::kBf16Squares,
              static_cast<int>(problem.a.block.cols)},
             largest.tokens, problem.k()),
      token_scales_(static_cast<std::size_t>(panel_.most_band_segments()) * kSide),
      sums_(largest, token_step(largest)) {}

const TileSums<float>& AmxBf16Products::sum(const Problem& problem, const Tile& tile) {
  sums_.clear(tile);
  for (int k = 0; k < problem.k(); k = panel_.end()) {
    if (panel_.fill(problem.a, tile, k)) read_token_scales(problem.a, tile);
    for (int channel = 0; channel < tile.channels; channel += amx::kStripChannels) {
      multiply_strip(problem.b, tile, channel);
    }
  }
  transpose_squares(kernels_, tile, sums_);
  return sums_;
}

void AmxBf16Products::read_token_scales(const ConstQuantized& a, const Tile& tile) {
  const amx::Panel panel = panel_.view();
  const int tokens = panel.bands * kSide;
  for (int token = 0; token < tokens; ++token) {
    const RowScales scales(a, tile.first_token + std::min(token, tile.tokens - 1));
    for (std::ptrdiff_t i = 0; i < std::ssize(panel.segments); ++i) {
      token_scales_[i * tokens + token] = scales[panel.segments[i].block];
    }
  }
}

void AmxBf16Products::multiply_strip(const Weights& b, const Tile& tile, int channel) {
  const amx::Panel panel = panel_.view();
  const int n = tile.first_channel + channel;
  amx::ScaledStrip strip{row_strip(b, n, panel, sums_.at(0, channel), sums_.stride(), gathered_),
                         {},
                         b.scales.col_stride,
                         token_scales_.data()};
  for (int i = 0; i < amx::kStripChannels; ++i) {
    const int row = n + std::min(i, strip.weights.rows.count - 1);
    strip.channel_scales.at(i) = element<float>(b.scales, row / static_cast<int>(b.block.rows), 0);
  }
  kernels_of(kernels_, b).multiply_bf16(panel, strip);
}

TileLimits AmxInt8Products::limits(const Problem& problem) {
  return limits_of(kInt8TileTokens, problem.m(),
                   segments_in(problem.k(), kSegmentCols) * amx::kInt8Squares);
}

AmxInt8Products::AmxInt8Products(const Host& host, const Problem& problem, const Tile& largest)
    : kernels_(*host.amx),
      panel_({kernels_.arrange.int8, amx::kInt8Squares, kSegmentCols}, largest.tokens, problem.k()),
      sums_(largest, token_step(largest)) {}

const TileSums<std::int32_t>& AmxInt8Products::sum(const Problem& problem, const Tile& tile) {
  sums_.clear(tile);
  for (int k = 0; k < problem.k(); k = panel_.end()) {
    panel_.fill(problem.a, tile, k);
    for (int channel = 0; channel < tile.channels; channel += amx::kStripChannels) {
      multiply_strip(problem.b, tile, channel);
    }
  }
  transpose_squares(kernels_, tile, sums_);
  return sums_;
}

void AmxInt8Products::multiply_strip(const Weights& b, const Tile& tile, int channel) {
  const amx::Panel panel = panel_.view();
  const int n = tile.first_channel + channel;
  std::int32_t* const sums = sums_.at(0, channel);
  if (format::description_of(b.format).is_packed()) {
    kernels_.multiply_w4a8(
        panel, {packed_strip(b, n), packed_strip(b, channel_after(n, b)), sums, sums_.stride()});
  } else {
    kernels_of(kernels_, b)
        .multiply_int8(panel, row_strip(b, n, panel, sums, sums_.stride(), gathered_));
  }
}

}  // namespace octavo::cpu

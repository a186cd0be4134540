#include "cpu/amx_products.hpp"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "cpu/packed_strip.hpp"

namespace octavo::cpu {
namespace {

using amx::kSide;

static_assert(kTileChannelStep % amx::kStripChannels == 0);

constexpr int kPassTokens = 2 * kSide;
constexpr int kPanelSquares = 1024;  // 1 MB: half of L2.
constexpr int kFp8TileTokens = 128;  // Each segment adds to a strip's sums, which then fit L1.
constexpr int kW4A8TileTokens = 256;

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
amx::Codes codes_of(const ConstMatrix& codes, int row, int rows, std::span<const Segment> segments,
                    std::vector<std::uint8_t>& gathered) {
  rows = std::min(rows, static_cast<int>(codes.rows) - row);
  const std::uint8_t* first = element<std::uint8_t>(codes, row, segments.front().first);
  if (codes.col_stride == 1) return {first, codes.row_stride, rows};
  const std::ptrdiff_t cols = segments.back().end() - segments.front().first;
  gathered.resize(rows * cols);
  std::uint8_t* const out = gathered.data();
  const std::int64_t row_stride = codes.row_stride;
  const std::int64_t col_stride = codes.col_stride;
  for (int i = 0; i < rows; ++i) {
    for (std::ptrdiff_t j = 0; j < cols; ++j) {
      out[i * cols + j] = first[i * row_stride + j * col_stride];
    }
  }
  return {out, cols, rows};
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

bool AmxPanel::fill(const ConstMatrix& codes, const Tile& tile, int first) {
  const Source source{&codes, tile.first_token, first};
  if (std::exchange(source_, source) == source) return false;
  bands_ = bands_of(tile.tokens);
  segments_.clear();
  for (int col = first; col < codes.cols && std::ssize(segments_) < capacity_ / bands_;
       col = end()) {
    segments_.push_back(segment_at(col, static_cast<int>(codes.cols), format_.block_cols));
  }
  amx::Square* out = squares_.data();
  for (int token = 0; token < bands_ * kSide; token += kSide) {
    // A band that only completes a pass repeats the last token.
    const int row = tile.first_token + std::min(token, tile.tokens - 1);
    amx::Codes band = codes_of(codes, row, kSide, segments_, gathered_);
    for (const Segment& segment : segments_) {
      format_.arrange(band, segment.count, out);
      band.first += segment.count;
      out += format_.segment_squares;
    }
  }
  return true;
}

TileLimits AmxFp8Products::limits(const Problem& problem) {
  const auto block_cols = static_cast<int>(problem.a.block.cols);
  return limits_of(kFp8TileTokens, problem.m(),
                   segments_in(problem.k(), block_cols) * amx::kFp8Squares);
}

AmxFp8Products::AmxFp8Products(const Host& host, const Problem& problem, const Tile& largest)
    : kernels_(*host.amx),
      panel_({kernels_.arrange_fp8, amx::kFp8Squares, static_cast<int>(problem.a.block.cols)},
             largest.tokens, problem.k()),
      token_scales_(static_cast<std::size_t>(panel_.most_band_segments()) * kSide),
      sums_(largest, token_step(largest)) {}

const TileSums<float>& AmxFp8Products::sum(const Problem& problem, const Tile& tile) {
  sums_.clear(tile);
  for (int k = 0; k < problem.k(); k = panel_.end()) {
    if (panel_.fill(problem.a.codes, tile, k)) read_token_scales(problem.a, tile);
    for (int channel = 0; channel < tile.channels; channel += amx::kStripChannels) {
      multiply_strip(problem.b, tile, channel);
    }
  }
  transpose_squares(kernels_, tile, sums_);
  return sums_;
}

void AmxFp8Products::read_token_scales(const ConstQuantized& a, const Tile& tile) {
  const amx::Panel panel = panel_.view();
  const int tokens = panel.bands * kSide;
  for (int token = 0; token < tokens; ++token) {
    const std::int64_t row = (tile.first_token + std::min(token, tile.tokens - 1)) / a.block.rows;
    for (std::ptrdiff_t i = 0; i < std::ssize(panel.segments); ++i) {
      token_scales_[i * tokens + token] = *element<float>(a.scales, row, panel.segments[i].block);
    }
  }
}

void AmxFp8Products::multiply_strip(const ConstQuantized& b, const Tile& tile, int channel) {
  const amx::Panel panel = panel_.view();
  const int n = tile.first_channel + channel;
  const auto strip_at = [&](int row) {
    return codes_of(b.codes, row, amx::kStripChannels, panel.segments, gathered_);
  };
  const amx::Codes weights = strip_at(n);
  const bool looks_ahead = b.codes.col_stride == 1 && b.codes.rows - n > amx::kStripChannels;
  amx::Fp8Strip strip{.weights = weights,
                      .upcoming = looks_ahead ? strip_at(n + amx::kStripChannels) : weights,
                      .channel_scales = {},
                      .scale_stride = b.scales.col_stride,
                      .token_scales = token_scales_.data(),
                      .sums = sums_.at(0, channel),
                      .sums_stride = sums_.stride()};
  for (int i = 0; i < amx::kStripChannels; ++i) {
    const int row = (n + std::min(i, weights.rows - 1)) / static_cast<int>(b.block.rows);
    strip.channel_scales.at(i) = element<float>(b.scales, row, 0);
  }
  kernels_.multiply_fp8(panel, strip);
}

TileLimits AmxW4A8Products::limits(const Problem& problem) {
  return limits_of(kW4A8TileTokens, problem.m(),
                   segments_in(problem.k(), qserve::kGroupCols) * amx::kInt8Squares);
}

AmxW4A8Products::AmxW4A8Products(const Host& host, const Problem& problem, const Tile& largest)
    : kernels_(*host.amx),
      panel_({kernels_.arrange_int8, amx::kInt8Squares, qserve::kGroupCols}, largest.tokens,
             problem.k()),
      sums_(largest, token_step(largest)) {}

const TileSums<std::int32_t>& AmxW4A8Products::sum(const Problem& problem, const Tile& tile) {
  sums_.clear(tile);
  for (int k = 0; k < problem.k(); k = panel_.end()) {
    panel_.fill(problem.a.codes, tile, k);
    for (int channel = 0; channel < tile.channels; channel += amx::kStripChannels) {
      const int n = tile.first_channel + channel;
      const int next = problem.n() - n > amx::kStripChannels ? n + amx::kStripChannels : n;
      kernels_.multiply_w4a8(panel_.view(), {.weights = packed_strip(problem.b, n),
                                             .upcoming = packed_strip(problem.b, next),
                                             .sums = sums_.at(0, channel),
                                             .sums_stride = sums_.stride()});
    }
  }
  transpose_squares(kernels_, tile, sums_);
  return sums_;
}

}  // namespace octavo::cpu

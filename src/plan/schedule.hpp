// Which block computes which tile. Block index and grid size are arguments, so hosts can test it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "numeric/host_device.hpp"
#include "numeric/integer.hpp"

namespace octavo::plan {

/// The operand that a pair of blocks loads once for both.
enum class Multicast : std::uint8_t { none, tokens, weights };

/// All that the mainloop knows of its work.
struct Tile {
  int first_token;
  int tokens;  ///< How many exist: fewer than the kernel's at the edge, and possibly none.
  int first_channel;
  int first_block;  ///< The K range, in blocks of one stage's depth.
  int end_block;

  // In grouped work, where these differ from tile to tile:
  int expert = 0;
  bool weights_read_once = false;

  bool is_last = false;  ///< Of its block, in a `PersistentSchedule`.

  OCTAVO_HOST_DEVICE int blocks() const { return end_block - first_block; }
};

/// A matmul cut into one kernel's tiles.
struct TileGrid {
  int m = 0;
  int tile_tokens = 0;
  int tile_channels = 0;
  int token_tiles = 0;
  int channel_tiles = 0;
  int k_blocks = 0;
  int first_channel = 0;
  int token_bytes = 0;  ///< In a whole row of K.

  static constexpr TileGrid of(int tile_tokens, int tile_channels, int m, int n, int k, int depth,
                               int value_bytes = 1) {
    return {.m = m,
            .tile_tokens = tile_tokens,
            .tile_channels = tile_channels,
            .token_tiles = ceil_div(m, tile_tokens),
            .channel_tiles = ceil_div(n, tile_channels),
            .k_blocks = ceil_div(k, depth),
            .token_bytes = std::min(k, 1 << 28) * value_bytes};
  }

  /// The number of tiles, counting those beyond the edge that complete a pair.
  constexpr int paired_tiles(Multicast multicast) const {
    return round_up(token_tiles, multicast == Multicast::weights ? 2 : 1) *
           round_up(channel_tiles, multicast == Multicast::tokens ? 2 : 1);
  }

  OCTAVO_HOST_DEVICE Tile at(int token_tile, int channel_tile) const {
    const int first_token = token_tile * tile_tokens;
    const int tokens_left = m > first_token ? m - first_token : 0;
    return {.first_token = first_token,
            .tokens = tokens_left < tile_tokens ? tokens_left : tile_tokens,
            .first_channel = first_channel + channel_tile * tile_channels,
            .first_block = 0,
            .end_block = k_blocks};
  }
};

/// How many rows of units, each `stacked` tiles high, make a band: the tokens that stay in L2 while
/// the weights pass. Where no band would fit, a wave of tiles reads least when it covers a square.
inline int band_height(const TileGrid& grid, int stacked) {
  constexpr int kBandBytes = 12 << 20;
  constexpr int kSquareWaveTokens = 2048;
  const int tokens = std::max(kSquareWaveTokens, kBandBytes / std::max(grid.token_bytes, 1));
  return std::min(ceil_div(tokens, grid.tile_tokens * stacked),
                  ceil_div(grid.token_tiles, stacked));
}

/// Deals out units, each a tile or a multicast pair of tiles, to the clusters in turn. An odd tile
/// is paired with one beyond the edge, so that both blocks of a pair take the same steps.
///
/// Units run down a band of tokens and then across, so that neighbours read the same weights. In a
/// single wave of pairs that share their weights, neighbours gain more by sharing their tokens.
class PersistentSchedule {
 public:
  PersistentSchedule(const TileGrid& grid, Multicast multicast, int blocks)
      : grid_(grid),
        token_pair_(multicast == Multicast::weights ? 1 : 0),
        channel_pair_(multicast == Multicast::tokens ? 1 : 0) {
    const int height = ceil_div(grid.token_tiles, 1 << token_pair_);
    const int width = ceil_div(grid.channel_tiles, 1 << channel_pair_);
    const bool runs_across = token_pair_ == 1 && grid.paired_tiles(multicast) <= blocks;
    const int most_height = runs_across ? 1 : band_height(grid, 1 << token_pair_);
    const int even_height = ceil_div(height, ceil_div(height, most_height));
    units_ = height * width;
    band_units_ = Divisor(even_height * width);
    band_height_ = Divisor(even_height);
    full_bands_ = band_height_.quotient(height);
    last_band_height_ = Divisor(std::max(1, band_height_.remainder(height)));
  }

  OCTAVO_HOST_DEVICE int units() const { return units_; }

  /// `block` matters only in a pair.
  OCTAVO_HOST_DEVICE Tile tile(int unit, int block = 0) const {
    const int band = band_units_.quotient(unit);
    const int place = band_units_.remainder(unit);
    const Divisor height = band < full_bands_ ? band_height_ : last_band_height_;
    const int down = band * band_height_.value() + height.remainder(place);
    const int across = height.quotient(place);
    return grid_.at((down << token_pair_) + (block & token_pair_),
                    (across << channel_pair_) + (block & channel_pair_));
  }

  OCTAVO_HOST_DEVICE Tile first_tile(int block) const { return tile(block >> paired(), block); }

  template <class Visit>
  OCTAVO_HOST_DEVICE void for_each_tile(int block, int blocks, Visit visit) const {
    for (int unit = block >> paired(); unit < units_; unit += blocks >> paired()) {
      Tile next = tile(unit, block);
      next.is_last = unit + (blocks >> paired()) >= units_;
      visit(next);
    }
  }

 private:
  OCTAVO_HOST_DEVICE int paired() const { return token_pair_ | channel_pair_; }

  TileGrid grid_;
  int token_pair_;  ///< 1 if a pair's tiles lie side by side along the tokens.
  int channel_pair_;
  int units_ = 0;
  int full_bands_ = 0;
  Divisor band_units_;
  Divisor band_height_;
  Divisor last_band_height_;
};

/// One tile for each cluster of `split` blocks, which share its K range as evenly as it divides.
class SplitKSchedule {
 public:
  SplitKSchedule(const TileGrid& grid, int split)
      : grid_(grid), split_(split), token_tiles_(grid.token_tiles) {}

  OCTAVO_HOST_DEVICE const Divisor& split() const { return split_; }

  OCTAVO_HOST_DEVICE Tile first_tile(int block) const { return tile(block); }

  template <class Visit>
  OCTAVO_HOST_DEVICE void for_each_tile(int block, int /*blocks*/, Visit visit) const {
    visit(tile(block));
  }

  OCTAVO_HOST_DEVICE Tile tile(int block) const {
    const int cluster = split_.quotient(block);
    const int rank = split_.remainder(block);
    // Neighbouring clusters read the same weights, so memory delivers them once.
    Tile tile = grid_.at(token_tiles_.remainder(cluster), token_tiles_.quotient(cluster));
    tile.first_block = split_.quotient(rank * grid_.k_blocks);
    tile.end_block = split_.quotient((rank + 1) * grid_.k_blocks);
    return tile;
  }

 private:
  TileGrid grid_;
  Divisor split_;
  Divisor token_tiles_;
};

}  // namespace octavo::plan

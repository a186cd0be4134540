// How groups are cut into tiles.
//
// The work is numbered in units, each a tile or a pair of tiles that share their tokens. Units run
// down a group's tokens, then across its channels, then on to the next group, so that those which
// share weights run together. Empty groups have no units.
#pragma once

#include <algorithm>
#include <cstdint>

#include "numeric/host_device.hpp"
#include "numeric/integer.hpp"
#include "plan/groups.hpp"
#include "plan/schedule.hpp"

namespace octavo::plan {

/// The height of a tile. With row ids, a tile is a run.
inline constexpr int kGroupedTokens = kRunAlignment;

/// Cutting K in fewer parts gains less than summing them costs.
inline constexpr int kLeastSplit = 3;

/// Memory limits a group of one tile's tokens, and arithmetic a taller one.
enum class List : std::uint8_t { light, heavy, all };

/// A unit, by its number within its group.
struct Place {
  Group group;
  int unit = 0;
};

class GroupedSchedule {
 public:
  /// `sharers` blocks take a unit, and up to `max_split` such clusters may share its K range.
  GroupedSchedule(const GroupTable& groups, const TileGrid& grid, int sharers, int max_split)
      : groups_(groups),
        tile_channels_(grid.tile_channels),
        k_blocks_(grid.k_blocks),
        sharers_(sharers),
        width_(ceil_div(grid.channel_tiles, sharers)),
        band_height_(band_height(grid, 1)),
        band_units_(std::max(1, band_height_ * width_)),
        max_split_(max_split) {}

  /// For blocks that work alone, on whole tiles.
  static GroupedSchedule of(const GroupTable& groups, int tile_channels, int m, int n, int k,
                            int depth) {
    return {groups, TileGrid::of(kGroupedTokens, tile_channels, m, n, k, depth), 1, 1};
  }

  OCTAVO_HOST_DEVICE const GroupTable& groups() const { return groups_; }

  /// The units that a group adds to a list.
  OCTAVO_HOST_DEVICE std::uint32_t units_of(const Group& group, List list) const {
    const List own = group.rows > kGroupedTokens ? List::heavy : List::light;
    return list == own || list == List::all ? height_of(group) * width_ : 0;
  }

  /// The parts to cut each unit's K range into, so that few units still occupy most clusters.
  OCTAVO_HOST_DEVICE int split_for(int units, int clusters) const {
    const int split = units > 0 ? clusters / units : 1;
    if (split < kLeastSplit) return 1;
    return split < max_split_ ? split : max_split_;
  }

  /// The tile that block `rank` of a cluster takes in a unit. It may have no tokens.
  template <class Lanes>
  OCTAVO_HOST_DEVICE Tile tile(const Place& where, int rank) const {
    const auto& [group, unit] = where;
    if (group.rows == 0) return {};
    const int above = band_units_.quotient(unit) * band_height_;
    const int place = band_units_.remainder(unit);
    const int left = height_of(group) - above;
    const int height = left < band_height_ ? left : band_height_;
    const int offset = (above + place % height) * kGroupedTokens;
    const Group rows = groups_.has_row_ids()
                           ? groups_.run_at<Lanes>(group.first_row + offset)
                           : Group{group.expert, group.first_row + offset, group.rows - offset};
    return {.first_token = rows.first_row,
            .tokens = rows.rows < kGroupedTokens ? rows.rows : kGroupedTokens,
            .first_channel = (place / height * sharers_ + rank) * tile_channels_,
            .first_block = 0,
            .end_block = k_blocks_,
            .expert = rows.expert,
            .weights_read_once = height_of(group) == 1};
  }

  /// One of the `split` parts of a tile's K range.
  OCTAVO_HOST_DEVICE Tile part(Tile tile, int index, int split) const {
    tile.first_block = index * k_blocks_ / split;
    tile.end_block = (index + 1) * k_blocks_ / split;
    return tile;
  }

 private:
  OCTAVO_HOST_DEVICE static int height_of(const Group& group) {
    return ceil_div(group.rows, kGroupedTokens);
  }

  GroupTable groups_;
  int tile_channels_;
  int k_blocks_;
  int sharers_;
  int width_;        ///< Units across a group.
  int band_height_;  ///< A tall group is taken in bands, as a dense matmul is.
  Divisor band_units_;
  int max_split_;
};

}  // namespace octavo::plan

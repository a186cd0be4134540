// Where a tile's products are summed.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cpu/scratch.hpp"
#include "cpu/tiles.hpp"

namespace octavo::cpu {

/// A row for each token. Inner loops may run past a tile's edges, to whole steps each way.
template <class T>
class TileSums {
 public:
  TileSums(const Tile& largest, int token_step)
      : token_step_(token_step),
        // An odd count of lines spreads the rows over the cache's sets.
        stride_(round_up(largest.channels, kTileChannelStep) + kLineBytes / sizeof(T)),
        sums_(round_up(largest.tokens, token_step) * stride_) {}

  void clear(const Tile& tile) {
    std::fill_n(sums_.data(), round_up(tile.tokens, token_step_) * stride_, T{});
  }

  T* at(int token, int channel) const { return &sums_[token * stride_ + channel]; }
  std::ptrdiff_t stride() const { return stride_; }

 private:
  int token_step_;
  std::ptrdiff_t stride_;
  Scratch<T> sums_;
};

}  // namespace octavo::cpu

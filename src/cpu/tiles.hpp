// How matmuls are cut into tasks. No task splits K, so results do not depend on the cut.
#pragma once

#include <algorithm>
#include <cstdint>

#include "numeric/integer.hpp"

namespace octavo::cpu {

inline constexpr int kMostTileChannels = 512;
inline constexpr int kTileChannelStep = 32;

struct Tile {
  int first_token;
  int tokens;
  int first_channel;
  int channels;
};

/// What suits a way of multiplying.
struct TileLimits {
  int most_tokens;
  int token_step;
  int most_channels;
  /// Enough that the last to finish keeps the others waiting only briefly.
  int tiles_per_thread = 8;
  int least_channels = kTileChannelStep;
};

/// Tiles run across the channels first, so a thread's next one usually has the same tokens.
class Tiles {
 public:
  /// Tiles are as wide as they can be while there are `wanted` of them.
  Tiles(int m, int n, int k, const TileLimits& limits, std::int64_t wanted)
      : m_(m), n_(n), channels_(limits.most_channels) {
    constexpr std::int64_t kLeastProducts = 1 << 16;  // Fewer would not repay waking a thread.
    const int even_share = ceil_div(m, ceil_div(m, limits.most_tokens));
    tokens_ = std::min(round_up(even_share, limits.token_step), limits.most_tokens);
    while (channels_ > limits.least_channels && count() < wanted &&
           std::int64_t{std::min(m, tokens_)} * channels_ * k > kLeastProducts) {
      channels_ /= 2;
    }
  }

  std::int64_t count() const { return std::int64_t{ceil_div(m_, tokens_)} * across(); }

  Tile operator[](std::int64_t index) const {
    const int token = static_cast<int>(index / across()) * tokens_;
    const int channel = static_cast<int>(index % across()) * channels_;
    return {token, std::min(tokens_, m_ - token), channel, std::min(channels_, n_ - channel)};
  }

 private:
  int across() const { return (n_ - 1) / channels_ + 1; }

  int m_;
  int n_;
  int tokens_;
  int channels_;
};

}  // namespace octavo::cpu

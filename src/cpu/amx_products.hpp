// The blocking of matmuls for AMX. A panel of transposed tokens stays in L2 while strips of
// weights pass.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/amx/kernels.hpp"
#include "cpu/backend.hpp"
#include "cpu/scratch.hpp"
#include "cpu/tile_sums.hpp"
#include "cpu/tiles.hpp"

namespace octavo::cpu {

/// One thread's panel. If that holds all of K, it also serves the next tile of the same tokens.
class AmxPanel {
 public:
  struct Format {
    amx::Arrange arrange;
    int segment_squares;
    int block_cols;
  };

  AmxPanel(const Format& format, int most_tokens, int k);

  /// Takes as many segments from column `first` as fit. Returns false if it held them already.
  bool fill(const Tokens& a, const Tile& tile, int first);

  amx::Panel view() const { return {squares_.data(), segments_, bands_}; }
  int end() const { return segments_.back().end(); }
  int most_band_segments() const { return capacity_; }

 private:
  struct Source {
    const Tokens* tokens = nullptr;
    int first_token = 0;
    int first_col = 0;
    bool operator==(const Source&) const = default;
  };

  Format format_;
  int capacity_;  ///< In segments of one band.
  Scratch<amx::Square> squares_;
  std::vector<Segment> segments_;
  std::vector<std::uint8_t> gathered_;
  int bands_ = 0;
  Source source_;
};

class AmxBf16Products {
 public:
  static TileLimits limits(const Problem& problem);

  AmxBf16Products(const Host& host, const Problem& problem, const Tile& largest);

  const TileSums<float>& sum(const Problem& problem, const Tile& tile);

 private:
  void read_token_scales(const ConstQuantized& a, const Tile& tile);
  void multiply_strip(const Weights& b, const Tile& tile, int channel);

  const amx::Kernels& kernels_;
  AmxPanel panel_;
  Scratch<float> token_scales_;
  TileSums<float> sums_;
  std::vector<std::uint8_t> gathered_;
};

class AmxInt8Products {
 public:
  static TileLimits limits(const Problem& problem);

  AmxInt8Products(const Host& host, const Problem& problem, const Tile& largest);

  const TileSums<std::int32_t>& sum(const Problem& problem, const Tile& tile);

 private:
  void multiply_strip(const Weights& b, const Tile& tile, int channel);

  const amx::Kernels& kernels_;
  AmxPanel panel_;
  TileSums<std::int32_t> sums_;
  std::vector<std::uint8_t> gathered_;
};

}  // namespace octavo::cpu

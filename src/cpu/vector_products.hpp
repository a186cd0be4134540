// The blocking of both matmuls for vector units. A panel of tokens stays in L2 while strips of
// weights pass.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/kernels.hpp"
#include "cpu/scratch.hpp"
#include "cpu/tile_sums.hpp"
#include "cpu/tiles.hpp"

namespace octavo::cpu {

/// Tokens are widened into the panel, and each strip of weights into L1 as its turn comes.
class VectorFp8Products {
 public:
  static TileLimits limits(const Problem& problem);

  VectorFp8Products(const Host& host, const Problem& problem, const Tile& largest);

  const TileSums<float>& sum(const Problem& problem, const Tile& tile);

 private:
  /// Where a span's segments lie.
  struct Span {
    /// The span that starts at `first`, which is the end of the one before.
    Span(int first, int k, int block_cols);

    int padded_cols() const { return size * segment_cols; }
    bool needs_padding() const { return end - segments[0].first < padded_cols(); }

    std::array<Segment, kSpanSegments> segments{};
    int size = 0;
    int segment_cols;
    int end;
  };

  const std::uint8_t* codes_of(const ConstMatrix& codes, int row, const Span& span);
  static void read_scales(const ConstQuantized& operand, int row, const Span& span, WideSpan& out);
  void widen_panel(const ConstQuantized& a, const Tile& tile, int k);
  void multiply_strip(const ConstQuantized& b, const Tile& tile, int channel);

  const Fp8Kernels& kernels_;
  int panel_spans_;
  Scratch<WideSpan> wide_;  ///< The strip, and then the panel.
  TileSums<float> sums_;
  std::vector<Span> spans_;
  std::array<std::uint8_t, kSpanCols> gathered_;
};

/// The panel holds all of K, and weights are multiplied as they are stored.
class VectorW4A8Products {
 public:
  static TileLimits limits(const Problem& problem);

  VectorW4A8Products(const Host& host, const Problem& problem, const Tile& largest);

  const TileSums<std::int32_t>& sum(const Problem& problem, const Tile& tile);

 private:
  void arrange(const ConstMatrix& codes, const Tile& tile);

  const W4A8Kernels& kernels_;
  int groups_;
  Scratch<TokenGroup> tokens_;
  Scratch<std::int32_t> token_sums_;
  TileSums<std::int32_t> sums_;
  int arranged_from_ = -1;
};

}  // namespace octavo::cpu

// Tokens, widened to the type that vector units multiply.
#pragma once

#include <cstdint>
#include <vector>

#include "cpu/kernels.hpp"
#include "cpu/scratch.hpp"
#include "cpu/span.hpp"
#include "cpu/tiles.hpp"
#include "plan/problem.hpp"

namespace octavo::cpu {

inline constexpr int kTokenStep = 12;  ///< Whole batches of the inner loops, or nearly.

/// Some spans of a tile's tokens, which stay in L2 while strips of weights pass.
class TokenPanel {
 public:
  static constexpr int kMostSpans = 264;  // 300 KB.

  TokenPanel(const TokenKernels& kernels, int most_tokens, int k);

  /// Takes as many spans from column `k` as fit. So fewer tokens make a longer panel, and each row
  /// of weights is read in one sweep.
  void fill(const Problem& problem, const Tile& tile, int k);

  /// The first span of every token, then the second, and so on.
  const TokenSpan* data() const { return tokens_.data(); }
  const std::vector<Span>& spans() const { return spans_; }
  int first() const { return spans_.front().first(); }
  int end() const { return spans_.back().end(); }

  /// Where the strip that follows these channels of the tile starts. After a panel's last strip
  /// comes the first of the next panel, or of the next tile.
  At strip_after(const Problem& problem, const Tile& tile, int end_channel) const;

 private:
  const TokenKernels& kernels_;
  int capacity_;
  Scratch<TokenSpan> tokens_;
  std::vector<Span> spans_;
  std::vector<std::uint8_t> gathered_;
};

}  // namespace octavo::cpu

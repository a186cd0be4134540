// The blocking of matmuls for vector units. A panel of tokens stays in L2 while strips of
// weights pass.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/kernels.hpp"
#include "cpu/scratch.hpp"
#include "cpu/tile_sums.hpp"
#include "cpu/tiles.hpp"
#include "cpu/token_panel.hpp"

namespace octavo::cpu {

/// For weights in plain rows. Tokens are widened into the panel, and each strip of weights into L1
/// as its turn comes.
template <class Sum>
class VectorDotProducts {
 public:
  static TileLimits limits(const Problem& problem);

  VectorDotProducts(const Host& host, const Problem& problem, const Tile& largest);

  const TileSums<Sum>& sum(const Problem& problem, const Tile& tile);

 private:
  static constexpr bool kIsScaled = std::is_floating_point_v<Sum>;

  Lookahead strip_after(const Problem& problem, const Tile& tile, int channel) const;
  void multiply_strip(const Problem& problem, const Tile& tile, int channel);

  const DotKernels& kernels_;
  TokenPanel panel_;
  Scratch<WeightSpan> strip_;
  TileSums<Sum> sums_;
  std::vector<std::uint8_t> gathered_;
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
  std::pair<const Problem*, int> arranged_;  ///< Whose tokens the panel holds, and from which.
};

}  // namespace octavo::cpu

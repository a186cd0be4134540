// The blocking of matmuls whose weights are in records.
#pragma once

#include "cpu/backend.hpp"
#include "cpu/kernels.hpp"
#include "cpu/scratch.hpp"
#include "cpu/tile_sums.hpp"
#include "cpu/tiles.hpp"
#include "cpu/token_panel.hpp"

namespace octavo::cpu {

/// A panel of tokens stays in L2, and each strip passes through L1 a record at a time.
class RecordProducts {
 public:
  static TileLimits limits(const Problem& problem);

  RecordProducts(const Host& host, const Problem& problem, const Tile& largest);

  const TileSums<float>& sum(const Problem& problem, const Tile& tile);

 private:
  Rows records_at(const Weights& b, At at) const;
  void multiply_strip(const Problem& problem, const Tile& tile, int channel);
  void finish(const Problem& problem, const Tile& tile);

  const RecordKernels& kernels_;
  records::Layout layout_;
  TokenPanel panel_;
  Scratch<ChannelWords> words_;
  TileSums<float> sums_;
};

}  // namespace octavo::cpu

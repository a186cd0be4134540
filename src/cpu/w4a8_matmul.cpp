// The W4A8 matmul's blocking. A tile's tokens stay in L2 while the packed weights pass.
#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "cpu/backend.hpp"
#include "cpu/kernels.hpp"
#include "cpu/threads.hpp"
#include "cpu/tiles.hpp"

namespace octavo::cpu {
namespace {

using w4a8::kGroupCols;
using w4a8::kPackSide;

static_assert(kTileChannelStep % kPackSide == 0);

/// One thread's scratch memory, and its way through a tile.
class Worker {
 public:
  Worker(const Kernels& kernels, const W4A8Problem& problem, std::size_t most_tokens)
      : kernels_(kernels),
        problem_(problem),
        groups_(ceil_div(problem.k(), kGroupCols)),
        tokens_(most_tokens * groups_),
        token_sums_(tokens_.size()),
        sums_(most_tokens * kMostTileChannels) {}

  void compute(const Tile& tile) {
    if (groups_ > 0) {
      if (tile.first_token != arranged_from_) arrange(tile);
      for (int channel = 0; channel < tile.channels; channel += kPackSide)
        multiply_strip(tile, channel);
    }
    store(tile);
  }

 private:
  void arrange(const Tile& tile) {
    const ConstMatrix& codes = problem_.a.codes;
    for (int i = 0; i < tile.tokens * groups_; ++i) {
      const int k = i % groups_ * kGroupCols;
      const std::int8_t* source = element<std::int8_t>(codes, tile.first_token + i / groups_, k);
      const int count = std::min(kGroupCols, problem_.k() - k);
      if (count == kGroupCols && codes.col_stride == 1) {
        token_sums_[i] = kernels_.w4a8.arrange(source, tokens_[i]);
        continue;
      }
      std::array<std::int8_t, kGroupCols> gathered{};
      for (int j = 0; j < count; ++j) gathered.at(j) = source[j * codes.col_stride];
      token_sums_[i] = kernels_.w4a8.arrange(gathered.data(), tokens_[i]);
    }
    arranged_from_ = tile.first_token;
  }

  void multiply_strip(const Tile& tile, int channel) {
    const Int4Weight& b = problem_.b;
    const int n = tile.first_channel + channel;
    const auto columns = [&](const ConstMatrix& matrix) {
      return matrix.data != nullptr ? element<std::int8_t>(matrix, 0, n) : nullptr;
    };
    kernels_.w4a8.multiply({.packs = element<std::uint8_t>(b.packed, n, 0),
                            .end_of_weights = element<std::uint8_t>(b.packed, b.packed.rows, 0),
                            .scales = columns(b.group_scales),
                            .zeros = columns(b.group_zeros),
                            .scale_stride = b.group_scales.row_stride,
                            .zero_stride = b.group_zeros.row_stride,
                            .groups = groups_,
                            .tokens = tokens_.data(),
                            .token_sums = token_sums_.data(),
                            .token_count = tile.tokens,
                            .sums = &sums_[channel],
                            .sums_stride = kMostTileChannels});
  }

  void store(const Tile& tile) const {
    const auto of_channels = [&](const ConstMatrix& matrix) {
      std::array<float, kMostTileChannels> values{};
      values.fill(w4a8::kNoBias);
      if (matrix.data != nullptr) {
        kernels_.rows.load(matrix, {0, tile.first_channel}, std::span(values).first(tile.channels));
      }
      return values;
    };
    const auto scales = of_channels(problem_.b.scales);
    const auto zeros = of_channels(problem_.b.zeros);
    const auto biases = of_channels(problem_.bias);
    const bool per_channel = problem_.b.zeros.data != nullptr;
    for (std::int64_t token = 0; token < tile.tokens; ++token) {
      const std::int64_t row = tile.first_token + token;
      float token_scale = 0;
      float row_sum = 0;
      kernels_.rows.load(problem_.a.scales, {row}, {&token_scale, 1});
      if (per_channel) kernels_.rows.load(problem_.a.sums, {row}, {&row_sum, 1});
      auto values = biases;
      const auto results = std::span(values).first(tile.channels);
      kernels_.w4a8.finish(results, &sums_[token * kMostTileChannels], scales.data(),
                           per_channel ? zeros.data() : nullptr, token_scale, row_sum);
      kernels_.rows.store(problem_.out, {row, tile.first_channel}, results);
    }
  }

  const Kernels& kernels_;
  const W4A8Problem& problem_;
  int groups_;
  std::vector<TokenGroup> tokens_;
  std::vector<std::int32_t> token_sums_;
  std::vector<std::int32_t> sums_;
  int arranged_from_ = -1;
};

}  // namespace

void matmul(const W4A8Problem& problem, const Host& host) {
  constexpr int kPanelCols = 128 * 1024;  // 256 KB once arranged.
  constexpr int kBatch = 8;               // Of the widest inner loop.
  const int batches = std::clamp(kPanelCols / kBatch / std::max(problem.k(), 1), 1, 12);
  const Tiles tiles(problem.m(), problem.n(), problem.k(), batches * kBatch,
                    kTilesPerThread * host.executor.threads());
  share_out(host.executor, tiles.count(), [&](Tasks& tasks) {
    Worker worker(host.kernels, problem, tiles[0].tokens);
    while (const auto task = tasks.next()) worker.compute(tiles[*task]);
  });
}

}  // namespace octavo::cpu

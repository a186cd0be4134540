// What every matmul does: threads draw tiles, have their products summed, and store the results.
#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "cpu/amx_products.hpp"
#include "cpu/backend.hpp"
#include "cpu/kernels.hpp"
#include "cpu/record_products.hpp"
#include "cpu/row_source.hpp"
#include "cpu/threads.hpp"
#include "cpu/tile_sums.hpp"
#include "cpu/tiles.hpp"
#include "cpu/vector_products.hpp"
#include "numeric/int8.hpp"
#include "reference/reference.hpp"

namespace octavo::cpu {
namespace {

using ChannelValues = std::array<float, kMostTileChannels>;

/// The tile's part of a row, which is all `absent` if it has no data.
std::span<float> load_channels(const ConstMatrix& row, float absent, const Tile& tile,
                               const Kernels& kernels, ChannelValues& buffer) {
  const auto values = std::span(buffer).first(tile.channels);
  if (row.data != nullptr) {
    kernels.rows.load(row, {0, tile.first_channel}, values);
  } else {
    std::ranges::fill(values, absent);
  }
  return values;
}

/// For weights with one scale along K. Channels may share it.
std::span<float> load_scales(const Weights& b, const Tile& tile, const Kernels& kernels,
                             ChannelValues& buffer) {
  if (b.block.rows == 1) return load_channels(transposed(b.scales), 0, tile, kernels, buffer);
  for (int i = 0; i < tile.channels; ++i) buffer.at(i) = RowScales(b, tile.first_channel + i)[0];
  return std::span(buffer).first(tile.channels);
}

void store_row(const Problem& problem, At at, std::span<float> results, const Kernels& kernels) {
  if (problem.addend.data != nullptr) {
    ChannelValues buffer;
    const auto addend = std::span(buffer).first(results.size());
    kernels.rows.load(problem.addend, at, addend);
    std::ranges::transform(results, addend, results.begin(), std::plus());
  }
  kernels.rows.store(problem.out, at, results);
}

void store(const Problem& problem, const Tile& tile, const TileSums<float>& sums,
           const Kernels& kernels) {
  ChannelValues buffer;
  const auto biases = load_channels(problem.bias, 0, tile, kernels, buffer);
  for (int token = 0; token < tile.tokens; ++token) {
    const std::span results(sums.at(token, 0), tile.channels);
    std::ranges::transform(results, biases, results.begin(), std::plus());
    store_row(problem, {tile.first_token + token, tile.first_channel}, results, kernels);
  }
}

void store(const Problem& problem, const Tile& tile, const TileSums<std::int32_t>& sums,
           const Kernels& kernels) {
  std::array<ChannelValues, 4> buffers;
  const auto scales = load_scales(problem.b, tile, kernels, buffers[0]);
  const auto zeros = load_channels(transposed(problem.b.zeros), 0, tile, kernels, buffers[1]);
  const auto biases = load_channels(problem.bias, int8::kNoBias, tile, kernels, buffers[2]);
  const auto results = std::span(buffers[3]).first(tile.channels);
  const bool per_channel = problem.b.zeros.data != nullptr;
  for (int token = 0; token < tile.tokens; ++token) {
    const std::int64_t row = tile.first_token + token;
    float token_scale = 0;
    float row_sum = 0;
    kernels.rows.load(problem.a.scales, {row}, {&token_scale, 1});
    if (per_channel) kernels.rows.load(problem.a.sums, {row}, {&row_sum, 1});
    std::ranges::copy(biases, results.begin());
    kernels.rows.finish(results, sums.at(token, 0), scales.data(),
                        per_channel ? zeros.data() : nullptr, token_scale, row_sum);
    store_row(problem, {row, tile.first_channel}, results, kernels);
  }
}

/// Each thread has its own `Products`, with scratch memory for the largest tile.
template <class Products>
void run_tiles(std::span<const Problem> problems, const Host& host) {
  std::vector<Tiles> tiles;
  std::vector<std::int64_t> starts = {0};
  Tile largest{};
  for (const Problem& problem : problems) {
    const TileLimits limits = Products::limits(problem);
    const std::int64_t wanted = std::int64_t{limits.tiles_per_thread} * host.executor.threads();
    const Tiles& cut = tiles.emplace_back(problem.m(), problem.n(), problem.k(), limits,
                                          ceil_div(wanted, std::ssize(problems)));
    starts.push_back(starts.back() + cut.count());
    largest.tokens = std::max(largest.tokens, cut[0].tokens);
    largest.channels = std::max(largest.channels, cut[0].channels);
  }
  share_out(host.executor, starts.back(), [&](Tasks& tasks) {
    Products products(host, problems[0], largest);
    std::size_t part = 0;
    while (const auto task = tasks.next()) {
      while (*task >= starts[part + 1]) ++part;
      const Tile tile = tiles[part][*task - starts[part]];
      store(problems[part], tile, products.sum(problems[part], tile), host.kernels);
    }
  });
}

}  // namespace

void matmul(std::span<const Problem> problems, const Host& host) {
  if (problems.empty()) return;
  const format::Operands operands = problems[0].operands();
  const bool is_packed = operands.description().is_packed();
  const bool has_amx = host.amx != nullptr && host.amx->arrange[operands.tokens] != nullptr;
  if (operands.has_exact_sums()) {
    // Both ways are exact, and less than a register of tokens does not repay decoding the weights.
    std::int64_t rows = 0;
    for (const Problem& problem : problems) rows += problem.m();
    if (has_amx && rows >= amx::kSide * std::ssize(problems)) {
      run_tiles<AmxInt8Products>(problems, host);
    } else if (is_packed) {
      run_tiles<VectorW4A8Products>(problems, host);
    } else {
      run_tiles<VectorDotProducts<std::int32_t>>(problems, host);
    }
  } else if (operands.description().has_records) {
    run_tiles<RecordProducts>(problems, host);
  } else if (is_packed) {
    for (const Problem& problem : problems) reference::matmul(problem);
  } else if (has_amx) {
    // AMX rounds its own way, so it takes every batch: a row's bits must not depend on their size.
    run_tiles<AmxBf16Products>(problems, host);
  } else {
    run_tiles<VectorDotProducts<float>>(problems, host);
  }
}

}  // namespace octavo::cpu

// The sparse-attention indexer of DeepSeek-V3.2, which rates earlier tokens for each query:
//
//   score[i, j] = key_scale[j] * sum over heads h of weight[i, h] * max(0, q[i, h] . k[j])
//
// Codes are FP8, in rows of up to 128 that start on multiples of 16 bytes and are a multiple of 16
// wide. Indices are int32 or int64. Kernels clamp bad ones, and the CPU refuses them.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <variant>

#include "octavo/context.hpp"
#include "octavo/matrix.hpp"
#include "octavo/quantize.hpp"

namespace octavo::indexer {

struct Queries {
  ConstMatrix codes;    ///< `[rows * heads, width]`, with 1 to 64 heads.
  ConstMatrix weights;  ///< `[rows, heads]`, in bf16, fp16 or fp32. They include the codes' scales.
};

/// A page holds its keys' codes, and then their fp32 scales.
template <class Memory>
struct BasicCache {
  Memory* data = nullptr;
  std::int64_t pages = 0;
  std::int64_t page_keys = 64;
  std::int64_t width = 128;
  std::int64_t page_stride = page_keys * (width + 4);  ///< In bytes.

  /// Adding const is implicit, as it is for pointers.
  template <std::same_as<const void> Const>
  constexpr operator BasicCache<Const>() const {  // NOLINT(*-explicit-constructor)
    return {data, pages, page_keys, width, page_stride};
  }
};

using Cache = BasicCache<void>;
using ConstCache = BasicCache<const void>;

/// The keys of all requests, end to end. Row `i` has those from `starts[i]` up to `ends[i]`.
struct RaggedKeys {
  ConstMatrix codes;   ///< `[keys, width]`
  ConstMatrix scales;  ///< `[keys, 1]`, in fp32.
  ConstMatrix starts;  ///< `[1, rows]`. Ranges are cut to the keys that exist.
  ConstMatrix ends;
};

/// Each request has as many rows as any other, which are its latest tokens.
struct PagedKeys {
  ConstCache cache;
  /// `[requests, tokens]`, or `[requests, 1]` if each token has one key fewer than the next.
  ConstMatrix lengths;
  ConstMatrix block_table;  ///< `[requests, pages]`. Entries beyond a length may be anything.
};

using Keys = std::variant<RaggedKeys, PagedKeys>;

struct ScoreOptions {
  bool by_key = false;  ///< Key `j` goes to column `j`, and not to its position in the row's range.
  int max_sms = 0;      ///< The most SMs that scoring occupies; 0 means all.
  /// On sm90, ragged keys are then scored as paged ones are, which for many rows is slower.
  bool batch_invariant = false;
};

/// Writes each row's scores, as far as `out` is wide, and nothing outside the row's range.
void score(const Queries& queries, const Keys& keys, const Matrix& out,
           const ScoreOptions& options = {}, const Context& context = {});

struct SelectOptions {
  /// Ranges are cut to this length. It saves workspace, and so lets more rows share a launch.
  std::optional<std::int64_t> max_length{};
  int max_sms = 0;  ///< As for `score`.
  bool batch_invariant = false;
};

/// The scratch memory that `select` needs: at most 120 MB, unless one request needs more.
std::size_t select_workspace_bytes(const Queries& queries, const Keys& keys,
                                   const SelectOptions& options = {});

/// Fills int32 `out[rows, k]` with the positions of each row's `k` best scores, in rising order and
/// then -1. Ties go to the lower position, and NaN counts as minus infinity. `k` is at most 8,192.
void select(const Queries& queries, const Keys& keys, const Matrix& out,
            std::span<std::byte> workspace, const SelectOptions& options = {},
            const Context& context = {});

/// Quantises row `i` of bf16, fp16 or fp32 `keys` into slot `slots[0, i]`, unless that is negative.
/// Slots count keys through the pages, and must differ.
void store(const ConstMatrix& keys, const ConstMatrix& slots, const Cache& cache,
           const QuantizeOptions& options = {}, const Context& context = {});

/// Copies request `r`'s first keys to the rows from `offsets[0, r]` up to `offsets[0, r + 1]`.
/// `codes` and `scales` are as in `RaggedKeys`.
void gather(const ConstCache& cache, const ConstMatrix& block_table, const ConstMatrix& offsets,
            const Matrix& codes, const Matrix& scales, const Context& context = {});

}  // namespace octavo::indexer

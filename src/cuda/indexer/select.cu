// Each row's best k merits, exactly, with a block to a row.
//
// An entry's *rank* is its merit followed by its index, inverted. So no two are equal, ties go to
// the lower position, and the best k are simply those whose rank reaches some *cutoff*.
//
// A long row is read once. A sample gives a cutoff that a few more than k entries should reach, and
// the exact one is then found among those, in shared memory. Should the sample mislead, the row is
// searched where it lies, as short ones are.
#include <cmath>
#include <cstdint>

#include "cuda/backend.hpp"
#include "cuda/indexer/block_scan.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/runtime/launch.hpp"

namespace octavo::gpu {
namespace {

using indexer::SelectStep;
using Rank = std::uint64_t;
using Quad = Pack<std::uint32_t, 4>;

constexpr int kThreads = 512;
constexpr int kCandidates = indexer::kMostSelected;
constexpr int kDigitBits = 11;
constexpr int kBins = 1 << kDigitBits;
static_assert(kBins == 4 * kThreads);

/// They start on 16 bytes, and may be read on to a multiple of four.
struct Entries {
  const std::uint32_t* merits;
  int count;

  __device__ Quad quad(int first) const { return *reinterpret_cast<const Quad*>(merits + first); }

  /// The index is moved up against the merit, so that no digit is spent on its leading zeros.
  __device__ int spare_bits() const { return __clz(count); }

  __device__ Rank rank(std::uint32_t merit, int index) const {
    return Rank{merit} << 32 | ~(static_cast<std::uint32_t>(index) << spare_bits());
  }
};

struct alignas(16) Block {
  std::uint32_t merits[kCandidates];
  std::uint32_t positions[kCandidates];
  Pack<int, 4> bins[kThreads];
  BlockScan<int, kThreads> scans[2];
  struct {
    int bin;
    int wanted;
    int count;
  } found;

  __device__ static int thread() { return static_cast<int>(threadIdx.x); }

  /// A cutoff that exactly `wanted` entries reach, found a digit at a time from the top.
  __device__ Rank cutoff_for(const Entries& entries, int wanted) {
    Rank cutoff = 0;
    for (int open_bits = 64;;) {
      const int shift = max(open_bits - kDigitBits, 0);
      bins[thread()] = {};
      __syncthreads();
      for (int first = 4 * thread(); first < entries.count; first += 4 * kThreads) {
        const Quad quad = entries.quad(first);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          // A rank with other leading digits lands beyond the bins, also if it wraps round.
          const Rank bin = (entries.rank(quad.values[i], first + i) - cutoff) >> shift;
          if (first + i < entries.count && bin < 1U << (open_bits - shift)) {
            atomicAdd(&bins[0].values[0] + bin, 1);
          }
        }
      }
      __syncthreads();
      find_bin(wanted);
      cutoff += Rank{static_cast<unsigned>(found.bin)} << shift;
      if (found.wanted == found.count) return cutoff;
      wanted = found.wanted;
      open_bits = shift;
    }
  }

  /// Finds the bin of the last entry that is wanted, counting down from the highest.
  __device__ void find_bin(int wanted) {
    const int place = kThreads - 1 - thread();
    const Pack<int, 4> own = bins[place];
    int above = scans[0].of(own.values[0] + own.values[1] + own.values[2] + own.values[3]).before;
#pragma unroll
    for (int i = 3; i >= 0; --i) {
      const int count = own.values[i];
      if (above < wanted && wanted <= above + count) found = {4 * place + i, wanted - above, count};
      above += count;
    }
    __syncthreads();
  }

  /// Bit `i` says whether entry `first + 32 * thread() + i` reaches the cutoff.
  __device__ static std::uint32_t marks_of(const Entries& entries, Rank cutoff, int first) {
    // Eight lanes load 32 neighbouring entries at a time, so each gets four bits for each lane.
    const int part = thread() % 8;
    const int start = first + 32 * (thread() - part) + 4 * part;
    Quad quads[8] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (start + 32 * i < entries.count) quads[i] = entries.quad(start + 32 * i);
    }
    std::uint32_t marks = 0;
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const Rank rank = entries.rank(quads[i / 4].values[i % 4], start + i / 4 * 32 + i % 4);
      if (rank >= cutoff) marks |= 1U << i;
    }
    // They then transpose these eight by eight nibbles.
#pragma unroll
    for (int distance = 4; distance > 0; distance /= 2) {
      const std::uint32_t low = ~0U / ((1U << 4 * distance) + 1);
      const std::uint32_t other = __shfl_xor_sync(kAllLanes, marks, distance);
      marks = (part & distance) == 0 ? (marks & low) | (other & low) << 4 * distance
                                     : (marks & ~low) | (other & ~low) >> 4 * distance;
    }
    const int left = entries.count - first - 32 * thread();
    return left >= 32 ? marks : marks & ((1U << max(left, 0)) - 1);
  }

  /// Lists in order the indices of those that reach the cutoff, as far as there is room, and counts
  /// them all. The list may replace entries that are no more than candidates, as a scan parts their
  /// reads from its writes.
  __device__ int list(const Entries& entries, Rank cutoff, std::uint32_t* indices) {
    static_assert(kCandidates <= 32 * kThreads);
    int count = 0;
    for (int first = 0, round = 0; first < entries.count; first += 32 * kThreads, ++round) {
      std::uint32_t marks = marks_of(entries, cutoff, first);
      const auto [before, total] = scans[round % 2].of(__popc(marks));
      for (int place = count + before; marks != 0 && place < kCandidates; marks &= marks - 1) {
        indices[place++] = first + 32 * thread() + __ffs(static_cast<int>(marks)) - 1;
      }
      count += total;
    }
    __syncthreads();
    return count;
  }

  /// Fills `positions` and `merits` with what the sample takes for the best, and counts those.
  __device__ int gather_candidates(const Entries& row, int k) {
    // Quads at even distances, about one in 32.
    const int log_quads = min(max(25 - __clz(row.count - 1), 9), 11);
    const auto position_of = [&](int index) {
      return static_cast<int>(std::int64_t{index / 4} * (row.count / 4) >> log_quads) * 4 +
             index % 4;
    };
    const Entries sample{merits, 4 << log_quads};
    for (int first = 4 * thread(); first < sample.count; first += 4 * kThreads) {
      *reinterpret_cast<Quad*>(&merits[first]) = row.quad(position_of(first));
    }
    // Six standard deviations are three if a quad's neighbours always agree.
    const float expected = static_cast<float>(k * sample.count) / static_cast<float>(row.count);
    const int wanted = min(static_cast<int>(expected + 6 * sqrtf(expected)) + 4, sample.count);
    const Rank low = cutoff_for(sample, wanted);
    const auto last_tie = static_cast<int>(~static_cast<std::uint32_t>(low) >> sample.spare_bits());
    const int position = last_tie < sample.count ? position_of(last_tie) : row.count;

    const int count = list(row, row.rank(low >> 32, position), positions);
    for (int i = thread(); i < min(count, kCandidates); i += kThreads) {
      merits[i] = row.merits[positions[i]];
    }
    return count;
  }
};

__global__ void __launch_bounds__(kThreads, 2)
    select_best(const __grid_constant__ SelectStep step) {
  extern __shared__ __align__(16) std::byte memory[];
  Block& block = *reinterpret_cast<Block*>(memory);
  ptx::wait_for_prior_grid();
  ptx::admit_next_grid();
  const int index = static_cast<int>(blockIdx.x);
  const int k = step.k();
  const int length = step.ranges.of_row(index).length;
  const auto write = [&](const auto& position_at) {
    for (int i = Block::thread(); i < k; i += kThreads)
      *element<int>(step.out, index, i) = position_at(i);
  };
  if (length <= k) {
    write([&](int i) { return i < length ? i : -1; });
    return;
  }

  const Entries row{element<std::uint32_t>(step.merits, index, 0), length};
  const int candidates = length > kCandidates ? block.gather_candidates(row, k) : 0;
  const bool has_candidates = candidates >= k && candidates <= kCandidates;
  const Entries entries = has_candidates ? Entries{block.merits, candidates} : row;
  block.list(entries, block.cutoff_for(entries, k), block.merits);
  write([&](int i) {
    return static_cast<int>(has_candidates ? block.positions[block.merits[i]] : block.merits[i]);
  });
}

}  // namespace

void run(const SelectStep& step, const Context& context) {
  launch<select_best>(
      step, {.blocks = step.ranges.rows(), .threads = kThreads, .shared_bytes = sizeof(Block)},
      DeviceScope(context.device_index), context.stream);
}

}  // namespace octavo::gpu

// The two threads that deal with other blocks: the scheduler, which also makes TMA's loads, and the
// reporter.
#pragma once

#include <cstdint>
#include <cuda/atomic>

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/moe/products.cuh"

namespace octavo::gpu::tiled {

__device__ __forceinline__ auto counter_at(const Params& params, int index) {
  return cuda::atomic_ref<int, cuda::thread_scope_device>(params.workspace.counters[index]);
}

template <class T>
class Scheduler {
 public:
  __device__ Scheduler(const Params& params, const Thread& thread)
      : params_(params), ring_(params, thread), queue_(Shared::of(params, thread)) {}

  /// Memory is idle while the choices are routed. Most experts will be chosen, so this draws the
  /// start of what the first jobs are likely to be into L2.
  __device__ __forceinline__ void prefetch() const {
    constexpr int kPrefetchedStages = 8;
    const Product& product = params_.products[0];
    const int tiles = params_.jobs.gate_up_tiles;
    const int block = static_cast<int>(blockIdx.x);
#pragma unroll 1
    for (int stage = 0; stage < min(product.stages, kPrefetchedStages); ++stage) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ptx::prefetch_box_to_l2(weights_at(product, block / tiles, block % tiles, stage, half));
      }
    }
  }

  __device__ __forceinline__ void run() {
    const int first = draw();
    const Counts totals = *params_.workspace.totals;
    const JobList list(params_.jobs, totals.groups);
    const Loader of_products = totals.rows < params_.rows.value() ? Loader::gatherers : Loader::tma;
    for (Job job = list.at(first); job.kind != Job::Kind::end; job = list.at(draw())) {
      const Group group = params_.workspace.groups[job.group];
      wait_for(list.inputs_of(job));
      wait_for(list.room_for(job));
      if (job.kind == Job::Kind::combine) {
        queue_.post({job, list.counter_of(job), Pieces(params_, job).stages(), of_products, {}});
        with_products(params_, job.slab, [&](auto* slab) { load_pieces(job, of_products, slab); });
      } else {
        load_tiles({job, list.counter_of(job), params_.product_of(job).stages,
                    job.kind == Job::Kind::gate_up ? Loader::gatherers : Loader::tma, group});
      }
    }
    queue_.post({});
    ptx::admit_next_grid();
  }

 private:
  __device__ int draw() const {
    return atomicAdd(params_.workspace.counters + JobList::kDealer, 1);
  }

  /// Posting the job passes on what this acquires to the rest of the block.
  __device__ void wait_for(const Condition& condition) const {
    if (condition.count == 0) return;
    const auto counter = counter_at(params_, condition.counter);
    while (counter.load(cuda::memory_order_acquire) < condition.count) __nanosleep(100);
    ptx::fence_async_proxy_global();
  }

  template <class Value>
  __device__ __forceinline__ void load_pieces(const Job& job, Loader loader, const Value* slab) {
    const bool is_gathered = loader == Loader::gatherers;
    const Pieces pieces(params_, job);
    const int piece_values = static_cast<int>(params_.choices.ids.cols) * kChannels;
#pragma unroll 1
    for (int stage = 0; stage < pieces.stages(); ++stage, ring_.advance()) {
      const int bytes = is_gathered ? 0 : pieces.count(stage) * piece_values * int{sizeof(Value)};
      wait_for_stage();
      if (!is_gathered) {
        ptx::load_bytes(ring_.tokens(), slab + std::int64_t{pieces.first(stage)} * piece_values,
                        bytes, ring_.full());
      }
      ptx::arrive_expecting(ring_.full(), bytes);
    }
  }

  __device__ __forceinline__ void wait_for_stage() const {
    ring_.wait_until_empty();
    // Plain loads read records and products, and a release orders those only within their proxy.
    ptx::fence_async_proxy();
  }

  /// Returns the bytes. Rows after the group's come too, and their sums are never stored.
  __device__ __forceinline__ int load_hidden(const Group& group, int stage) const {
    const std::uint64_t policy = ptx::cache_policy(false);
#pragma unroll 1
    for (int row = 0; row < group.rows; row += kTokenStep) {
#pragma unroll
      for (int panel = 0; panel < T::kTokenBytes; ++panel) {
        const int place = (panel * params_.stage.tokens + row) * kBankBytes;
        const int col = stage * kDepth + panel * kBankBytes / T::kTokenBytes;
        ptx::load_box(ptx::shared_pointer<std::byte>(ring_.tokens() + place),
                      {&params_.hidden, group.first_row + row, col}, ring_.full(), policy);
      }
    }
    return round_up(group.rows, kTokenStep) * kDepth * T::kTokenBytes;
  }

  /// A *line* of the weights' map is a row of codes, or a strip of records.
  static constexpr int kLineRows = T::kHasRecords ? records::kRows : 1;

  __device__ static int line_bytes(const Product& product) {
    return T::kHasRecords ? product.records.bytes() : kDepth;
  }

  __device__ static ptx::BoxAt weights_at(const Product& product, int expert, int tile, int stage,
                                          int half) {
    const int elements = line_bytes(product) / (T::kHasRecords ? kPackedElementBytes : 1);
    return {&product.weights, product.channel(tile, half * kHalfChannels) / kLineRows,
            stage * elements, expert};
  }

  /// The block takes a job one tile at a time. Each is made from the last in the queue, as this
  /// thread has too few registers to keep it.
  __device__ __forceinline__ void load_tiles(Assignment tile) {
#pragma unroll 1
    for (; tile.tiles > 0; --tile.tiles, ++tile.part) {
      const Assignment& posted = queue_.post(tile);
      load_tile(tile, tile.rows);
      tile = posted;
    }
  }

  __device__ __forceinline__ void load_tile(const Job& job, const Group& group) {
    const Product& product = params_.product_of(job);
    const int half_bytes = kHalfChannels / kLineRows * line_bytes(product);
    const std::uint64_t policy = ptx::cache_policy(group.siblings == 0);
#pragma unroll 1
    for (int stage = 0; stage < product.stages; ++stage, ring_.advance()) {
      wait_for_stage();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ptx::load_box(ptx::shared_pointer<std::byte>(ring_.weights() + half * half_bytes),
                      weights_at(product, group.expert, job.part, stage, half), ring_.full(),
                      policy);
      }
      const int hidden_bytes = job.kind == Job::Kind::down ? load_hidden(group, stage) : 0;
      ptx::arrive_expecting(ring_.full(), 2 * half_bytes + hidden_bytes);
    }
  }

  const Params& params_;
  Ring ring_;
  JobQueue queue_;
};

/// A release waits until the block's stores have reached L2. No consumer should have to.
__device__ __forceinline__ void report_jobs(const Params& params, JobQueue queue) {
  for (;;) {
    const Assignment& job = queue.next();
    if (job.kind == Job::Kind::end) return;
    const int counter = job.counter;
    const bool is_last = job.tiles == 1;
    queue.wait_until_done();
    queue.free();
    if (is_last) counter_at(params, counter).fetch_add(1, cuda::memory_order_release);
  }
}

}  // namespace octavo::gpu::tiled

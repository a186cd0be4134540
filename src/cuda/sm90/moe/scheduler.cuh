// The two threads that deal with other blocks: the scheduler, which also loads the weights, and the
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

  __device__ __forceinline__ void run() {
    int index = draw();
    const JobList list(params_.jobs, *params_.workspace.group_count);
    for (Job job = list.at(index); job.kind != Job::Kind::end; job = list.at(index)) {
      // A tile of down can be as short as a trip to L2, so its successor is drawn early. Other jobs
      // are long or few, and a block that held two would leave another with none.
      if (job.kind == Job::Kind::down) index = draw();
      const Group group = params_.workspace.groups[job.group];
      wait_for(list.inputs_of(job));
      wait_for(list.room_for(job));
      if (job.kind == Job::Kind::combine) {
        const int stages = Pieces(params_, job).stages();
        queue_.post({job, group, list.counter_of(job), stages});
        pass(stages);
      } else {
        queue_.post({job, group, list.counter_of(job), params_.product_of(job).stages});
        load_weights(job, group);
      }
      if (job.kind != Job::Kind::down) index = draw();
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
  }

  /// For stages that hold no weights.
  __device__ void pass(int stages) {
#pragma unroll 1
    for (; stages > 0; --stages, ring_.advance()) {
      ring_.wait_until_empty();
      ptx::arrive(ring_.full());
    }
  }

  __device__ __forceinline__ void load_weights(const Job& job, const Group& group) {
    constexpr int kLineRows = T::kHasRecords ? records::kRows : 1;
    const Product& product = params_.product_of(job);
    const int line_bytes = T::kHasRecords ? product.records.bytes() : kDepth;
    const int line_elements = T::kHasRecords ? line_bytes / kPackedElementBytes : kDepth;
    const int half_bytes = kHalfChannels / kLineRows * line_bytes;
    const std::uint64_t policy = ptx::cache_policy(group.siblings == 0);
#pragma unroll 1
    for (int stage = 0; stage < product.stages; ++stage, ring_.advance()) {
      ring_.wait_until_empty();
      // Plain loads read records and products, and a release orders those only within their proxy.
      ptx::fence_async_proxy();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int line = product.channel(job.part, half * kHalfChannels) / kLineRows;
        ptx::load_box(ptx::shared_pointer<std::byte>(ring_.weights() + half * half_bytes),
                      {&product.weights, line, stage * line_elements, group.expert}, ring_.full(),
                      policy);
      }
      ptx::arrive_expecting(ring_.full(), 2 * half_bytes);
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
    queue.wait_until_done();
    queue.free();
    counter_at(params, counter).fetch_add(1, cuda::memory_order_release);
  }
}

}  // namespace octavo::gpu::tiled

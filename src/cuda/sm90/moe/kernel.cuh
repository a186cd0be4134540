// The tiled MoE kernel: both products, the gate and the combining, with one block on each SM.
//
// Its warps have four roles:
//
//   scheduler: one thread, which draws a job, waits for what that needs, and loads with TMA
//   gatherers: two warps, which bring scattered rows, and scales, into the same stages
//   consumers: warpgroups that multiply and finish a tile, or combine
//   reporter:  one thread, which tells other blocks that the job is done
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/moe/gather.cuh"
#include "cuda/sm90/moe/hidden.cuh"
#include "cuda/sm90/moe/products.cuh"
#include "cuda/sm90/moe/scheduler.cuh"

namespace octavo::gpu::tiled {

/// Each part of a job works out its lane's places afresh. Left to itself, ptxas works them all out
/// before the first job, and then has to spill them.
__device__ __forceinline__ Thread afresh(Thread thread) {
  thread.lane = static_cast<int>(kept(cuda::ptx::get_sreg_laneid()));
  return thread;
}

template <class T, class Mainloop>
__device__ __forceinline__ void consume(const Params& params, const Thread& thread,
                                        JobQueue queue) {
  Ring ring(params, thread);
  for (;; queue.finish()) {
    const Assignment& job = queue.next();
    // The shuffles keep the loop uniform, and with it the ring in uniform registers.
    const auto kind = static_cast<Job::Kind>(WarpLanes::from(0, static_cast<int>(job.kind)));
    if (kind == Job::Kind::end) return;
    if (kind == Job::Kind::combine) {
      with_products(params, job.slab,
                    [&](auto* slab) { combine(params, job, afresh(thread), ring, slab); });
    } else {
      const Product& product = params.product_of({kind});
      // All are cleared. Those that a narrow tile leaves alone would stay alive from job to job.
      Sums<T> sums;
      ptx::clear(sums[0]);
      ptx::clear(sums[1]);
      const float unit = Mainloop::multiply(params, product, WarpLanes::from(0, job.rows.rows),
                                            afresh(thread), ring, sums);
      const Thread finisher = afresh(thread);
      const Factors factors(product, job, queue.factors(), finisher, unit);
      if (kind == Job::Kind::down) {
        with_products(params, job.slab, [&](auto* slab) {
          store_products<T>(params, job, factors, finisher, sums, slab);
        });
      } else {
        HiddenStore<T>(params, job, finisher).store({params, factors, finisher, sums});
      }
    }
    __syncwarp();
  }
}

template <class T>
__device__ __forceinline__ void produce(const Params& params, const Thread& thread,
                                        JobQueue queue) {
  const int role = thread.warp - kConsumerWarps;
  if (role < kGatherThreads / kWarpSize) {
    Ring ring(params, thread);
    for (;; queue.finish()) {
      const Assignment& job = queue.next();
      if (job.kind == Job::Kind::end) return;
      if (job.kind != Job::Kind::combine) {
        Gatherer<T>(params, ring).load(job, queue.factors());
      } else if (job.loader == Loader::gatherers) {
        with_products(params, job.slab,
                      [&](auto* slab) { load_products(params, job, afresh(thread), ring, slab); });
      } else {
#pragma unroll 1
        for (int stage = 0; stage < job.stages; ++stage, ring.advance()) {
          ring.wait_until_empty();  // Or this arrival could count towards the stage's last lap.
          ptx::arrive(ring.full());
        }
      }
    }
  } else if (role == 2) {
    if (!ptx::elect_one()) return;
    for (const Product& product : params.products) ptx::prefetch_map(&product.weights);
    ptx::prefetch_map(&params.hidden);
    Scheduler<T> scheduler(params, thread);
    scheduler.prefetch();
    // All that the other roles read or write follows a job that this thread has posted.
    ptx::wait_for_prior_grid();
    scheduler.run();
  } else if (ptx::elect_one()) {
    report_jobs(params, queue);
  }
}

template <class T, template <class> class Mainloop>
__global__ void __launch_bounds__(kThreads, 1) tiled_moe(const __grid_constant__ Params params) {
  constexpr int kLoaderRegisters = 40;
  constexpr int kConsumerRegisters = 232;
  const Thread thread;
  Shared& shared = Shared::of(params, thread);
  if (thread.warp == 0) shared.init(thread.lane);
  ptx::publish_barriers(false);
  if (thread.warp < kConsumerWarps) {
    ptx::grow_registers<kConsumerRegisters>();
    consume<T, Mainloop<T>>(params, thread, JobQueue(shared));
  } else {
    ptx::shrink_registers<kLoaderRegisters>();
    produce<T>(params, thread, JobQueue(shared));
  }
}

}  // namespace octavo::gpu::tiled

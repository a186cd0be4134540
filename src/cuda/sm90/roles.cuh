// A dense kernel's roles, and how they walk their schedule.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/code_producer.cuh"

namespace octavo::gpu::sm90 {

template <class Params, class Visit>
__device__ __forceinline__ void for_each_tile(const Params& params, Visit visit) {
  params.schedule.for_each_tile(static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x), visit);
}

template <class Params, class Producer>
__device__ __forceinline__ void produce(const Params& params, Producer& producer) {
  producer.start(params.schedule.first_tile(static_cast<int>(blockIdx.x)));
  for_each_tile(params, [&](const plan::Tile& tile) { producer.load(tile); });
}

/// Gives each warp its role. `make_scale_producer` makes the second producer, which is a warp.
/// `deliver` is for a kernel that has a courier.
template <class T, class Params>
__device__ __forceinline__ void take_role(const Params& params, const Seat& seat,
                                          auto make_scale_producer, auto consume, auto... deliver) {
  if (seat.warp >= T::kConsumerWarps) {
    if constexpr (T::kTradesRegisters) ptx::shrink_registers<plan::kProducerRegisters>();
    if (seat.warp == T::kConsumerWarps) {
      if (!ptx::elect_one()) return;
      CodeProducer<T> producer(params.inputs, seat);
      produce(params, producer);
      producer.finish();
    } else if (seat.warp == T::kConsumerWarps + 1) {
      auto producer = make_scale_producer();
      produce(params, producer);
    } else if (sizeof...(deliver) > 0 && seat.warp == T::kConsumerWarps + 2 && ptx::elect_one()) {
      (deliver(), ...);
    }
  } else {
    if constexpr (T::kTradesRegisters) ptx::grow_registers<T::kTradedRegisters>();
    consume();
  }
}

}  // namespace octavo::gpu::sm90

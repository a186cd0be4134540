// The INT8 quantisers, whose rows have one scale each.
#include "cuda/backend.hpp"
#include "cuda/quant/int8.cuh"
#include "cuda/quant/whole_row.cuh"
#include "numeric/int8.hpp"

namespace octavo::gpu {
namespace {

struct Int8Output : Int8Rows {
  float floor;

  __device__ float scale_for(float amax) const {
    const float exact = int8::row_scale(amax, floor, scales.dtype);
    return with_float_type(scales.dtype, [&]<class Stored>(Stored) {
      return static_cast<float>(static_cast<Stored>(exact));
    });
  }

  template <int kRun>
  __device__ static auto encode(const Pack<float, kRun>& run, const Encoder& encoder) {
    return encode_int8(run, encoder);
  }
};

template <class Source>
void launch_step(const Int8Step<Source>& step, DType dtype, bool aligned, const Context& context) {
  const DeviceScope device(context.device_index);
  const Int8Output out{step.out, step.floor};
  with_runs<kNormRun>(dtype, aligned && whole_row::takes_runs(out.codes), [&]<class T, int kRun> {
    whole_row::launch_rows<T, kRun>(step.source, out, device, context.stream);
  });
}

}  // namespace

void run(const Int8Step<ConstMatrix>& step, const Context& context) {
  launch_step(step, step.source.dtype, has_aligned_rows(step.source, 16), context);
}

void run(const Int8Step<Gating>& step, const Context& context) {
  launch_step(step, step.source.gate_up.dtype, has_aligned_rows(step.source.gate_up, 16), context);
}

void run(const Int8Step<Norming>& step, const Context& context) {
  launch_step(step, step.source.x.dtype, is_aligned(step.source), context);
}

}  // namespace octavo::gpu

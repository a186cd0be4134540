#include "plan/cost_model.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace octavo::plan {
namespace {

/// The longest of several overlapping times, and a little more where two come close.
float bottleneck(std::initializer_list<float> times) {
  float sum = 0;
  for (const float time : times) {
    const float fourth = time * time * time * time;
    sum += fourth * fourth;
  }
  return std::sqrt(std::sqrt(std::sqrt(sum)));
}

float real(auto value) { return static_cast<float>(value); }

}  // namespace

float predict_microseconds(const Request& request, const MatmulPlan& plan,
                           const Calibration& calibration) {
  const Choice& choice = plan.choice;
  const KernelShape& shape = choice.shape();
  const Calibration::Kernel& kernel = calibration.kernels.at(choice.kernel);
  const TileGrid grid = TileGrid::of(shape, request.m, request.n, request.k);
  const float m = real(request.m);
  const float n = real(request.n);
  const float k = real(request.k);

  // The busiest SM's work. Split-K blocks run side by side, in as many rounds as it takes.
  const int jobs = grid.paired_tiles(choice.multicast) * choice.split;
  const int jobs_per_sm = ceil_div(jobs, std::min(plan.blocks, request.sms));
  const int resident = shape.swapped() ? std::min(jobs_per_sm, shape.max_resident()) : 1;
  const float rounds = real(ceil_div(jobs_per_sm, resident));
  const float stages = real(ceil_div(grid.k_blocks, choice.split));
  const float busy_share = real(jobs) / real(jobs_per_sm) / real(kH100.sm_count);

  const float token_bytes = m * k * real(grid.channel_tiles);
  const float weight_bytes = n * k * real(grid.token_tiles);
  const float l2 =
      (token_bytes * (choice.multicast == Multicast::tokens ? calibration.token_multicast : 1) +
       weight_bytes * (choice.multicast == Multicast::weights ? calibration.weight_multicast : 1)) /
      calibration.l2_bytes;
  const float memory = ((m + n) * k + 2 * m * n) / calibration.memory_bytes;
  const float delivery = real(jobs_per_sm) * stages * kBlockK *
                         (std::min(m, real(shape.tokens)) + std::min(n, real(shape.channels))) /
                         calibration.sm_bytes;
  const float waiting = rounds * stages / real(choice.stages) * calibration.latency;

  const float crowding = real(jobs_per_sm) - rounds;
  const float multiplying = (rounds + crowding * calibration.sharing) * stages * kernel.stage +
                            (rounds - 1) * kernel.tile;
  // Power limits act on the average over many microseconds.
  constexpr float kThrottleOnset = 30;
  const float slowdown = 1 + multiplying / (multiplying + kThrottleOnset) *
                                 (calibration.throttle * busy_share +
                                  calibration.traffic_power * std::min(1.0F, l2 / multiplying));

  float fixed = kernel.launch;
  if (choice.multicast != Multicast::none) fixed += calibration.pairing;
  if (choice.split > 1) {
    fixed += calibration.reduction + calibration.reduction_by_rank * real(choice.split) +
             calibration.reduction_by_size * real(fragment_count(shape) * jobs_per_sm);
  }
  // Scaled to the largest, so that the powers stay within range.
  const float unit = std::max({multiplying, memory, l2});
  return fixed + unit * bottleneck({multiplying * slowdown / unit, memory / unit, l2 / unit,
                                    delivery / unit, waiting / unit});
}

}  // namespace octavo::plan

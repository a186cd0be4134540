#include "plan/cost_model.hpp"

#include <algorithm>
#include <cmath>
#include <initializer_list>

namespace octavo::plan {
namespace {

/// The longest of several overlapping times, and a little more where two come close.
float bottleneck(std::initializer_list<float> times) {
  const float longest = std::max(times);
  float sum = 0;
  for (const float time : times) {
    const float square = (time / longest) * (time / longest);
    sum += square * square * square * square;
  }
  return longest * std::sqrt(std::sqrt(std::sqrt(sum)));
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
  const float weight_bytes = n * (shape.is_w4a8() ? 0.5F + 2.0F / kBlockK : 1);  // For each k.
  const float k = real(request.k);

  // The busiest SM's work. Split-K blocks run side by side, in as many rounds as it takes.
  const int jobs = grid.paired_tiles(choice.multicast) * choice.split;
  const int jobs_per_sm =
      ceil_div(jobs, std::min(plan.blocks, reachable_sms(request, choice.split)));
  const int resident = shape.splits() ? std::min(jobs_per_sm, shape.max_resident()) : 1;
  const float rounds = real(ceil_div(jobs_per_sm, resident));
  const float stages = real(ceil_div(grid.k_blocks, choice.split));
  const float busy_share = real(jobs) / real(jobs_per_sm) / real(kH100.sm_count);

  const Calibration::Pairing& pairing = calibration.pairings.at(static_cast<int>(choice.multicast));

  // Split-K with several tiles of tokens measures as if some weights came from memory twice.
  const float weight_reads = shape.splits() && grid.token_tiles > 1 ? 1 + calibration.rereading : 1;
  const float memory =
      ((m + weight_bytes * weight_reads) * k + 2 * m * n) / calibration.memory_bytes;
  const float l2 =
      (m * real(grid.channel_tiles) + weight_bytes * real(grid.token_tiles)) * k / pairing.l2_bytes;

  const float crowding = (real(jobs_per_sm) - rounds) * kernel.crowding;
  const float multiplying =
      (rounds + crowding) * stages * kernel.stage + (rounds - 1) * kernel.tile;
  // Power limits act on the average over many microseconds.
  constexpr float kThrottleOnset = 30;
  const float slowdown =
      1 + multiplying / (multiplying + kThrottleOnset) * busy_share * pairing.throttle;

  float fixed = pairing.launch;
  if (choice.split > 1) {
    fixed += calibration.summing_by_rank * real(choice.split) + kernel.summing * real(jobs_per_sm);
  }
  return fixed +
         bottleneck({kernel.launch + multiplying * slowdown, memory, l2 + calibration.latency});
}

}  // namespace octavo::plan

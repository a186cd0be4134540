#include "plan/cost_model.hpp"

#include <algorithm>

namespace octavo::plan {

float predict_microseconds(const MatmulProblem& problem, const MatmulPlan& plan, int sms) {
  const KernelShape& shape = plan.choice.shape();
  const TileGrid grid = TileGrid::of(shape, problem.m(), problem.n(), problem.k());
  const int waves = ceil_div(grid.token_tiles * grid.channel_tiles * plan.choice.split, sms);
  const int step = std::max(shape.tokens * shape.channels / 32, stage_bytes(shape) / 48) *
                   (shape.channels_per_scale == 1 ? 256 / shape.k_per_scale : 1);
  return static_cast<float>(waves) * static_cast<float>(ceil_div(grid.k_blocks, plan.choice.split) + 1) * static_cast<float>(step) / 1700;
}

}  // namespace octavo::plan

#include "plan/sm90/cost_model.hpp"

#include <algorithm>

#include "plan/cost.hpp"

namespace octavo::plan::sm90 {

float predict_microseconds(const Request& request, const Launch& launch, const Constants& c) {
  const KernelShape& shape = launch.shape();
  const TileGrid& grid = launch.grid;
  const double m = request.m, n = request.n, k = request.k;
  const int jobs = grid.paired_tiles(launch.multicast) * (shape.splits() ? launch.split : 1);
  const int each =
      ceil_div(jobs, std::min(launch.blocks, reachable_sms(request, launch.cluster())));
  const double stages = ceil_div(grid.k_blocks, launch.split);
  const double tensor =
      shape.tokens * shape.channels * shape.token_row_bytes() / 4096.0 / c.tensor_share;
  const double issue =
      shape.channels * shape.depth * shape.operands.decode_slots() / 1024.0 * c.issue_cycles;
  const double stage =
      bottleneck({tensor, issue, stage_bytes(shape) / c.intake_bytes, c.step_cycles});
  const double sm = each *
                    (stages * stage + shape.tokens * shape.channels / 128.0 * c.result_cycles) /
                    request.target.clock_mhz;
  const double memory = (n * shape.weight_row_bytes() / shape.depth * k +
                         m * k * shape.operands.token_bytes() + 2 * m * n) /
                        (request.target.memory_bytes * c.memory_share);
  return static_cast<float>(c.launch + bottleneck({sm, memory}) +
                            (launch.split > 1 ? c.summing : 0) +
                            (shape.quantizes ? 0 : quantizer_microseconds(request, c.launch)));
}

}  // namespace octavo::plan::sm90

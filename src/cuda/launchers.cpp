#include "cuda/launchers.hpp"

#include <variant>

#include "cuda/backend.hpp"
#include "cuda/moe/fused.hpp"
#include "cuda/moe/launchers.hpp"

namespace octavo::gpu {

void matmul(const Problem& problem, const plan::Plan& plan, std::byte* workspace,
            const Context& context) {
  const Queue queue{DeviceScope(context.device_index), context.stream, plan.overlaps, workspace};
  std::visit(
      [&](const auto& launch) {
        if constexpr (requires { launch.blocks; }) launch_matmul(problem, launch, queue);
      },
      plan.launch);
}

void moe(const MoeProblem& problem, const plan::FusedMoe& fused, std::byte* workspace,
         const Context& context) {
  // Under a cap, blocks that waited for their turn would hold the SMs that it keeps free.
  const Queue queue{DeviceScope(context.device_index), context.stream, problem.max_sms == 0,
                    workspace};
  std::visit([&](const auto& launch) { launch_moe(problem, launch, queue); }, fused);
}

}  // namespace octavo::gpu

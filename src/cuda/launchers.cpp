#include "cuda/launchers.hpp"

#include <variant>

#include "cuda/backend.hpp"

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

}  // namespace octavo::gpu

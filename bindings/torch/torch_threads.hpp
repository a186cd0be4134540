// PyTorch's own threads, for calls on the CPU. A second pool would compete with them.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <cstdint>
#include <functional>

#include "octavo/context.hpp"

namespace octavo::binding {

class TorchThreads final : public Executor {
 public:
  int threads() const override { return static_cast<int>(torch::stable::get_num_threads()); }

  void run(int count, const std::function<void()>& work) override {
    torch::stable::parallel_for(0, count, 1, [&](std::int64_t, std::int64_t) { work(); });
  }
};

}  // namespace octavo::binding

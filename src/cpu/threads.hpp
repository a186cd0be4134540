// Sharing work among threads. No task's result depends on which thread takes it.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>

#include "numeric/integer.hpp"
#include "octavo/context.hpp"

namespace octavo::cpu {

Executor& own_pool();

/// Hands out the numbers below a count, each once.
class Tasks {
 public:
  explicit Tasks(std::int64_t count) : count_(count) {}

  std::optional<std::int64_t> next() {
    const std::int64_t task = next_.fetch_add(1, std::memory_order_relaxed);
    return task < count_ ? std::optional(task) : std::nullopt;
  }

 private:
  std::int64_t count_;
  std::atomic<std::int64_t> next_ = 0;
};

/// Runs `work` on as many threads as can have a task. Passes on what any of them throws.
void share_out(Executor& executor, std::int64_t tasks, const std::function<void(Tasks&)>& work);

/// Calls `visit(first, end)` on ranges of `count` items, each of which has `size` values.
template <class Visit>
void for_each_range(Executor& executor, std::int64_t count, std::int64_t size, const Visit& visit) {
  constexpr std::int64_t kTaskValues = 1 << 15;  // Fewer would not repay waking a thread.
  const std::int64_t step = kTaskValues / std::clamp<std::int64_t>(size, 1, kTaskValues);
  share_out(executor, ceil_div(count, step), [&](Tasks& tasks) {
    while (const auto task = tasks.next()) visit(*task * step, std::min((*task + 1) * step, count));
  });
}

}  // namespace octavo::cpu

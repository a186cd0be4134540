#include "plan/steps.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

namespace octavo {

void DispatchStep::sort_on_host() const {
  const auto expert_at = [&](std::int64_t i) { return expert_of(i / ids.cols, i % ids.cols); };
  std::vector<std::int32_t> next(experts + 1);
  for (std::int64_t i = 0; i < ids.rows * ids.cols; ++i) {
    if (expert_at(i) >= 0) ++next[expert_at(i)];
  }
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  std::ranges::copy(next, offsets);
  for (std::int64_t i = 0; i < ids.rows * ids.cols; ++i) {
    rows[i] = expert_at(i) < 0 ? -1 : next[expert_at(i)]++;
  }
}

}  // namespace octavo

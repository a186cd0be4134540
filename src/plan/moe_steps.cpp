#include "plan/moe_steps.hpp"

#include <algorithm>
#include <numeric>
#include <vector>

namespace octavo {

void SortedChoices::sort_on_host() const {
  const auto expert_at = [&](int index) { return expert_of(index / top_k(), index % top_k()); };
  std::vector<std::int32_t> next(experts + 1);
  for (int i = 0; i < count(); ++i) {
    if (expert_at(i) >= 0) ++next[expert_at(i)];
  }
  std::exclusive_scan(next.begin(), next.end(), next.begin(), 0);
  std::ranges::copy(next, offsets);
  for (int i = 0; i < count(); ++i) rows[i] = expert_at(i) < 0 ? -1 : next[expert_at(i)]++;
}

}  // namespace octavo

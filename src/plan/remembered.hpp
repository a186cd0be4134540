// A search for a plan costs microseconds, and a model repeats a few shapes.
#pragma once

#include <array>
#include <cstddef>
#include <utility>

#include "plan/request.hpp"

namespace octavo::plan {

/// `kSearch(request)`, unless it is among this thread's latest few.
template <auto kSearch>
auto remembered(const Request& request) {
  constexpr std::size_t kRemembered = 16;
  thread_local std::array<std::pair<Request, decltype(kSearch(request))>, kRemembered> memory{};
  thread_local std::size_t oldest = 0;
  for (const auto& [known, answer] : memory) {
    if (known == request) return answer;
  }
  auto& entry = memory.at(oldest++ % kRemembered);
  entry = {request, kSearch(request)};
  return entry.second;
}

}  // namespace octavo::plan

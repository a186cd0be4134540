// The ways to launch the sm80 kernels.
#pragma once

#include <string>
#include <vector>

#include "plan/request.hpp"
#include "plan/sm80/choice.hpp"

namespace octavo::plan::sm80 {

/// Channels that would leave most of a wave of large tiles empty get a launch of their own.
struct Tail {
  int channels = 0;  ///< The last ones. With 0 there is no such launch.
  Choice choice{};
  int blocks = 0;
};

struct Launch {
  Choice choice;
  bool grouped = false;
  int blocks = 0;
  Tail tail{};
  float microseconds = 0;
};

/// For a request with no obstacle. Each gives right results. There are none for some operands.
std::vector<Launch> launches_for(const Request& request);

std::string describe(const Launch& launch);

}  // namespace octavo::plan::sm80

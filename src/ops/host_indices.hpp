// Indices where the host can check them: always on the CPU, and on a GPU in the checking mode.
#pragma once

#include <cstddef>
#include <initializer_list>
#include <vector>

#include "octavo/context.hpp"
#include "octavo/matrix.hpp"

namespace octavo::ops {

class HostIndices {
 public:
  explicit HostIndices(const Context& context) : context_(context) {}

  /// Points each matrix at memory that the host can read while this lives, or returns false.
  bool bring(std::initializer_list<ConstMatrix*> matrices);

 private:
  Context context_;
  std::vector<std::vector<std::byte>> copies_;
};

}  // namespace octavo::ops

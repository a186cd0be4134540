// Checks on INT4, MXFP4 and NVFP4 weights.
#pragma once

#include <string_view>

#include "format/table.hpp"

namespace octavo::ops {

/// For one matrix, or the first of a stack. Returns the weights as a `Problem` holds them.
Weights check_records(std::string_view name, Weights weights);

}  // namespace octavo::ops

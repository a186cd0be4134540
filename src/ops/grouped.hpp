// What the grouped matmul and the MoE layer share.
#pragma once

#include <string_view>

#include "octavo/grouped.hpp"
#include "ops/matmul.hpp"

namespace octavo::ops {

/// The result has no activations, groups or output yet.
Problem check_experts(std::string_view name, const Weight& experts, const GroupedOptions& options);

}  // namespace octavo::ops

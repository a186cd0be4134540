// The padding of DeepGEMM's contiguous layouts, which only `octavo.compat.deep_gemm` needs.
#pragma once

#include <cstdint>

#include "octavo/context.hpp"
#include "plan/padding.hpp"

namespace octavo::ops {

/// Checks the layout against the result, which is `step.cleared` even if it is not to be cleared.
void prepare_padding(PaddingStep step, std::int64_t experts, bool clears, const Context& context);

}  // namespace octavo::ops

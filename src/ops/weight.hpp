// Checks on weights of any format.
#pragma once

#include <string_view>

#include "format/table.hpp"
#include "octavo/grouped.hpp"
#include "ops/validate.hpp"

namespace octavo::ops {

/// A lone row's stride is arbitrary. This gives it a plausible one, so that the row takes the same
/// path as the matrix that it was cut from.
ConstMatrix with_plausible_stride(ConstMatrix codes);

/// For any format whose codes lie in plain rows.
Weight in_rows(Format format, const ConstQuantized& weight);

Weight weight_of(const Experts& experts);

/// Each returns the weights as a `Problem` holds them.
Weights check_matrix(std::string_view name, const Weight& weight);
Weights check_stack(std::string_view name, const Weight& weight);

/// The weights suit activations that are `k` wide.
void check_depth(std::string_view name, const Weights& weights, std::int64_t k);

/// `written` overlaps none of the weights' tensors, in any expert.
void check_apart(const NamedMatrix& written, std::string_view name, const Weights& weights);

}  // namespace octavo::ops

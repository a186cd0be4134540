// A linear layer: unquantised activations by quantised weights.
#pragma once

#include <cstddef>
#include <span>

#include "octavo/context.hpp"
#include "octavo/matmul.hpp"
#include "octavo/matrix.hpp"

namespace octavo {

/// The scratch memory that `linear` needs: at most 32 MB, or one quantised row if that is more.
std::size_t linear_workspace_bytes(const ConstMatrix& x, const ConstQuantized& weight);

/// Quantises each row of `x` in blocks as wide as the weight's, then multiplies as `matmul` does.
/// Given `options.input_format`, it treats the weight as a `Weight` instead.
/// `workspace` lies on the context's device; its contents and alignment do not matter.
void linear(const ConstMatrix& x, const ConstQuantized& weight, const Matrix& out,
            std::span<std::byte> workspace, const MatmulOptions& options = {},
            const Context& context = {});

}  // namespace octavo

// The parameters that the dense and the grouped kernels have in common.
#pragma once

#include "cuda/runtime/tensor_map.hpp"
#include "cuda/sm90/params.hpp"
#include "plan/problem.hpp"

namespace octavo::gpu::sm90 {

Operand make_operand(const ConstMatrix& codes, int tile_rows, bool multicast,
                     const Stack& stack = {}, const Lines& lines = kByteLines);
TokenScaleMap make_token_scale_map(const MatmulProblem& problem, const plan::KernelShape& shape);

Output make_output(const Matrix& out, const ConstMatrix& bias);
PanelOutput make_panel_output(const Matrix& out, const ConstMatrix& bias,
                              const plan::KernelShape& shape);

}  // namespace octavo::gpu::sm90

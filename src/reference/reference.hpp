// The scalar back end: the definition of each operation, written to be read.
#pragma once

#include "octavo/matrix.hpp"
#include "octavo/quantize.hpp"
#include "plan/problem.hpp"

namespace octavo::reference {

void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options);
void dequantize(const ConstQuantized& x, const Matrix& out);
void matmul(const MatmulProblem& problem);

}  // namespace octavo::reference

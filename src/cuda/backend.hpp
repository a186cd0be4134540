// The CUDA back ends' entry points. Arguments are already validated, and never empty.
#pragma once

#include "octavo/context.hpp"
#include "octavo/matrix.hpp"
#include "octavo/quantize.hpp"
#include "plan/matmul_plan.hpp"
#include "plan/problem.hpp"

namespace octavo::gpu {

/// Whether this build has kernels. Without them every other function here throws.
bool is_built();

struct DeviceInfo {
  int architecture = 0;  ///< 90 for sm90.
  int sm_count = 0;
};

DeviceInfo device_info(int device_index);

void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
              const Context& context);
void dequantize(const ConstQuantized& x, const Matrix& out, const Context& context);
void matmul_sm80(const MatmulProblem& problem, const plan::MatmulPlan& plan,
                 const Context& context);
void matmul_sm90(const MatmulProblem& problem, const plan::MatmulPlan& plan,
                 const Context& context);

}  // namespace octavo::gpu

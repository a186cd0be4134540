// The CUDA back ends' entry points. Arguments are already validated, and never empty.
#pragma once

#include <cstddef>
#include <span>

#include "octavo/context.hpp"
#include "octavo/matrix.hpp"
#include "octavo/quantize.hpp"
#include "plan/grouped_plan.hpp"
#include "plan/matmul_plan.hpp"
#include "plan/problem.hpp"
#include "plan/steps.hpp"

namespace octavo::gpu {

/// Whether this build has kernels. Without them there is no driver, and all else here throws.
bool is_built();

/// Does not start CUDA, which would keep a forked process from using it.
bool has_driver();

struct DeviceInfo {
  int architecture = 0;  ///< 90 for sm90.
  int sm_count = 0;
  int shared_bytes = 0;  ///< In each SM.
};

DeviceInfo device_info(int device_index);

/// Whether the stream is being captured into a graph, and so cannot be waited for.
bool is_capturing(const Context& context);

/// Waits for the stream. Only the checking mode does this.
void copy_to_host(std::span<std::byte> host, const void* device, const Context& context);

void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
              const Context& context);
void dequantize(const ConstQuantized& x, const Matrix& out, const Context& context);
void run(const SiluMulStep& step, const Context& context);
void run(const RmsNormStep& step, const Context& context);
void run(const Int8Step<ConstMatrix>& step, const Context& context);
void run(const Int8Step<Gating>& step, const Context& context);
void run(const Int8Step<Norming>& step, const Context& context);
void run(const DispatchStep& step, const Context& context);
void run(const CombineStep& step, const Context& context);
void matmul_any_layout(const MatmulProblem& problem, const plan::MatmulPlan& plan,
                       const Context& context);
void matmul_any_layout(const W4A8Problem& problem, const plan::MatmulPlan& plan,
                       const Context& context);
void grouped_matmul_any_layout(const GroupedProblem& problem, const plan::GroupedPlan& plan,
                               const Context& context);
void matmul_sm80(const MatmulProblem& problem, const plan::MatmulPlan& plan,
                 const Context& context);
void matmul_sm90(const MatmulProblem& problem, const plan::MatmulPlan& plan,
                 const Context& context);
/// For a plan that `plan::can_quantize`. The activations are `x`, and `problem.a` is not touched.
void linear_sm90(const ConstMatrix& x, const MatmulProblem& problem, const plan::MatmulPlan& plan,
                 const Context& context);
void linear_sm90(const ConstMatrix& x, const W4A8Problem& problem, const plan::MatmulPlan& plan,
                 const Context& context);
void matmul_sm80(const W4A8Problem& problem, const plan::MatmulPlan& plan, const Context& context);
void matmul_sm90(const W4A8Problem& problem, const plan::MatmulPlan& plan, const Context& context);
void grouped_matmul_sm80(const GroupedProblem& problem, const plan::GroupedPlan& plan,
                         const Context& context);
void grouped_matmul_sm90(const GroupedProblem& problem, const plan::GroupedPlan& plan,
                         std::byte* workspace, const Context& context);

}  // namespace octavo::gpu

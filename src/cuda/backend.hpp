// The CUDA back ends' entry points. Arguments are already validated, and never empty.
#pragma once

#include <cstddef>
#include <span>

#include "format/repack.hpp"
#include "octavo/context.hpp"
#include "octavo/matrix.hpp"
#include "octavo/quantize.hpp"
#include "plan/indexer/steps.hpp"
#include "plan/moe_steps.hpp"
#include "plan/padding.hpp"
#include "plan/plan.hpp"
#include "plan/problem.hpp"
#include "plan/steps.hpp"

namespace octavo::gpu {

/// Whether this build has kernels. Without them there is no driver, and all else here throws.
bool is_built();

/// Does not start CUDA, which would keep a forked process from using it.
bool has_driver();

/// 90 for sm90.
int architecture_of(int device_index);

/// All but the back end. For clusters it needs the device's context, and makes one if there is
/// none.
Target target_of(int device_index, bool with_clusters = false);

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
void run(const GateStep& step, const Context& context);
void run(const CombineStep& step, const Context& context);
void run(const PaddingStep& step, const Context& context);
void run(const indexer::ScoreStep& step, const Context& context);
void run(const indexer::SelectStep& step, const Context& context);
void run(const indexer::StoreStep& step, const Context& context);
void run(const indexer::GatherStep& step, const Context& context);
void run(const records::ChooseChannelScales& pass, const Context& context);
void run(const records::FillRecords& pass, const Context& context);
void run(const records::EmptyRecords& pass, const Context& context);
/// For a plan that is not the host's. Only the slow kernel is ever given an empty K.
void matmul(const Problem& problem, const plan::Plan& plan, std::byte* workspace,
            const Context& context);

}  // namespace octavo::gpu

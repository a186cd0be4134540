// The CPU back end's entry points. Arguments are already validated, and have results to write.
#pragma once

#include <span>

#include "octavo/context.hpp"
#include "plan/indexer/steps.hpp"
#include "plan/moe_steps.hpp"
#include "plan/padding.hpp"
#include "plan/problem.hpp"
#include "plan/steps.hpp"
#include "plan/target.hpp"

namespace octavo::cpu {

/// The last instruction set that this processor and this build both have, as far as `limit`.
/// Only a limit that includes AMX asks the system for it.
CpuIsa newest_isa(CpuIsa limit = CpuIsa::amx);

/// The one to use unless another is asked for.
CpuIsa fastest_isa();

struct Kernels;
namespace amx {
struct Kernels;
}

/// What a call runs on.
struct Host {
  Host(CpuIsa isa, const Context& context);
  Host(const Host& host, Executor& other) : kernels(host.kernels), amx(host.amx), executor(other) {}

  const Kernels& kernels;
  const amx::Kernels* amx;  ///< Null unless the instruction set has it.
  Executor& executor;
};

void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
              const Host& host);
void dequantize(const ConstQuantized& x, const Matrix& out, const Host& host);

/// The problems differ only in their rows and their data, as a grouped matmul's parts do.
void matmul(std::span<const Problem> problems, const Host& host);

void run(const SiluMulStep& step, const Host& host);
void run(const RmsNormStep& step, const Host& host);
void run(const Int8Step<ConstMatrix>& step, const Host& host);
void run(const Int8Step<Gating>& step, const Host& host);
void run(const Int8Step<Norming>& step, const Host& host);
void run(const DispatchStep& step, const Host& host);
void run(const GateStep& step, const Host& host);
void run(const CombineStep& step, const Host& host);
void run(const PaddingStep& step, const Host& host);
void run(const indexer::ScoreStep& step, const Host& host);
void run(const indexer::SelectStep& step, const Host& host);
void run(const indexer::StoreStep& step, const Host& host);
void run(const indexer::GatherStep& step, const Host& host);

}  // namespace octavo::cpu

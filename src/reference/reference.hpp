// The scalar back end: the definition of each operation, written to be read.
#pragma once

#include <cstdint>

#include "octavo/matrix.hpp"
#include "octavo/quantize.hpp"
#include "plan/indexer/steps.hpp"
#include "plan/moe_steps.hpp"
#include "plan/padding.hpp"
#include "plan/problem.hpp"
#include "plan/steps.hpp"

namespace octavo::reference {

void quantize(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options);
void dequantize(const ConstQuantized& x, const Matrix& out);
void matmul(const Problem& problem);

void run(const SiluMulStep& step);
void run(const RmsNormStep& step);
void run(const Int8Step<ConstMatrix>& step);
void run(const Int8Step<Gating>& step);
void run(const Int8Step<Norming>& step);
void run(const DispatchStep& step);
void run(const GateStep& step);
void run(const CombineStep& step);
void run(const PaddingStep& step);
void run(const indexer::ScoreStep& step);
void run(const indexer::SelectStep& step);
void run(const indexer::StoreStep& step);
void run(const indexer::GatherStep& step);

}  // namespace octavo::reference

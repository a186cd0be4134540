// Checks on the indexer's arguments. Each returns them as the kernels take them.
#pragma once

#include "octavo/indexer.hpp"
#include "ops/validate.hpp"
#include "plan/indexer/steps.hpp"

namespace octavo::indexer {

/// All but the output and the device.
ScoreStep check_scoring(const Queries& queries, const Keys& keys);

/// `out` overlaps neither itself nor anything that scoring reads.
void check_apart(const ops::Name& name, const ConstMatrix& out, const ScoreStep& step);

StoreStep check_storing(const ConstMatrix& keys, const ConstMatrix& slots, const Cache& cache,
                        const QuantizeOptions& options);

GatherStep check_gathering(const ConstCache& cache, const ConstMatrix& block_table,
                           const ConstMatrix& offsets, const Matrix& codes, const Matrix& scales);

/// These refuse the indices that a kernel would clamp, if the host may read them.
void check_values(ScoreStep step, const Context& context);
void check_values(StoreStep step, const Context& context);
void check_values(GatherStep step, const Context& context);

}  // namespace octavo::indexer

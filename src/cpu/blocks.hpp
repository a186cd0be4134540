// Quantising on one thread, for the steps that share out rows.
#pragma once

#include <cstdint>

#include "cpu/kernels.hpp"
#include "octavo/quantize.hpp"

namespace octavo::cpu {

/// Quantises the blocks from `first` to `end`, counting along each row of blocks in turn.
void quantize_blocks(const ConstMatrix& x, const Quantized& out, const QuantizeOptions& options,
                     std::int64_t first, std::int64_t end, const RowKernels& rows);

/// Quantises a matrix of one row into row `row` of `out`.
void quantize_row(const ConstMatrix& x, const Quantized& out, std::int64_t row,
                  const QuantizeOptions& options, const RowKernels& rows);

}  // namespace octavo::cpu
